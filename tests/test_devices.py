"""A worker on a GPU hands it one micro-batch after another, and reads nothing back between them."""

import pytest
import torch
from jobs import classify, noisy_job
from torch import nn

import instep
from instep.compute.batches import Batches
from instep.compute.passes import Passes
from instep.compute.replica import Replica
from instep.compute.stopwatch import Stopwatch
from instep.job import plan_of
from instep.plan import Spec

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def with_a_metric(model, batch):
    return instep.Loss(classify(model, batch), metrics={"largest": batch[0].max(), "one": 1})


def sum_on(device, load=None, before=lambda: None, **changes):
    job = noisy_job(loss=with_a_metric, **changes)
    batches, replica = Batches(job, plan_of(job)), Replica(job, device)
    load = load or (lambda packed: batches.unpack(packed, device))
    passes = Passes(replica, batches.plan, lambda spec: load(batches.make(spec)), Stopwatch(device))
    total = passes.gradient(Spec("train", 1, 0), chained=False)
    before()
    for number in (1, 2):
        total.absorb(passes.gradient(Spec("train", 1, number), chained=False))
    replica.buffers.commit(total.buffers)
    return total


def test_passes_and_their_sum_need_no_number_of_the_device():
    """The meta device has none, so reading one raises."""
    meta = torch.device("meta")
    batch = [torch.empty(4, 6, device=meta), torch.empty(4, dtype=torch.int64, device=meta)]
    total = sum_on(meta, load=lambda packed: batch)
    assert total.weight == 12 and total.metrics["one"] == (12, 12)
    assert total.loss.is_meta and total.metrics["largest"][0].dtype == torch.float64
    assert total.buffers.norms.shape == (3, 400)


@pytest.mark.gpu
@needs_a_gpu
def test_a_gpu_is_not_waited_for_and_gives_the_cpus_numbers():
    def model():
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))

    try:
        strict = {"before": lambda: torch.cuda.set_sync_debug_mode("error")}
        total = sum_on(torch.device("cuda", 0), model=model, **strict)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    reference = sum_on(torch.device("cpu"), model=model)
    assert total.mean_loss() == pytest.approx(reference.mean_loss(), rel=1e-4)
    assert total.mean_metrics() == pytest.approx(reference.mean_metrics())
    torch.testing.assert_close(total.dense, reference.dense, check_device=False)
