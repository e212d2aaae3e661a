"""A workload on DistributedDataParallel, tuned: one all-reduce per step, overlapped with the last
backward pass, and gradients that are views of its buckets. Rank 0 prints when each step ended.

Usage: ddp.py WORKLOAD STEPS FETCH STORE_FILE, with RANK and WORLD_SIZE set. FETCH is `samples` for
an ordinary DataLoader, or `batches` to index the tensors once per batch, as instep does.
"""

import contextlib
import itertools
import json
import os
import sys
import time

import torch
import torch.distributed as dist
import workloads
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


def main(workload: str, steps: int, fetch: str, store: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    job = workloads.job(workload, steps)
    torch.manual_seed(job.seed)
    model = DistributedDataParallel(job.model(), gradient_as_bucket_view=True)
    optimizer = job.optimizer(model)
    sampler = DistributedSampler(job.data)
    if fetch == "samples":
        loader = DataLoader(job.data, job.micro_batch_size, sampler=sampler)
    else:
        indices = BatchSampler(sampler, job.micro_batch_size, drop_last=False)
        loader = DataLoader(job.data, batch_size=None, sampler=indices)

    def all_batches():
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader

    batches, ends = all_batches(), []
    per_rank = job.batch_size // job.micro_batch_size // size
    for _ in range(steps):
        for number in range(per_rank):
            with contextlib.nullcontext() if number == per_rank - 1 else model.no_sync():
                (job.loss(model, next(batches)) / per_rank).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.time())
    if rank == 0:
        print(json.dumps(ends))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4])
