"""What the files beside this one were made with, by commit 358ca8c3. Change none of them.

`run/` is `instep train job.py --workers 2 --out run --checkpoint-every 4`, slowed by a sleep in the
loss and stopped with Ctrl-C, less its ticket, lock and TensorBoard file. `swarm.safetensors` is
`codec.dumps(swarm(epochs=3))`.
"""

import torch
from torch import nn

import instep


class Dropout(nn.Module):
    """torch's own draws other masks where it is built without MKL."""

    def forward(self, inputs):
        return inputs * (torch.rand_like(inputs) > 0.25) / 0.75 if self.training else inputs


def model():
    # A bias before BatchNorm has a gradient of pure rounding, which Adam would blow up.
    first = nn.Linear(4, 8, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(8), nn.Tanh(), Dropout(), nn.Linear(8, 3))


def loss(model, batch):
    logits, labels = model(batch[0]), batch[1]
    accuracy = (logits.argmax(1) == labels).float().mean()
    return instep.Loss(nn.functional.cross_entropy(logits, labels), metrics={"accuracy": accuracy})


def points(count):
    inputs = torch.rand(count, 4, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


job = instep.Job(
    model=model,
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.1),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16),
    data=points(60),
    loss=loss,
    batch_size=16,
    micro_batch_size=6,
    epochs=4,
    seed=3,
    eval_data=points(20),
    eval_every=3,
)


def swarm(epochs, state=None):
    """The state of a lone peer with local steps and an outer optimizer, after so many epochs."""
    torch.manual_seed(0)
    net, (inputs, labels) = nn.Linear(4, 3), points(60).tensors
    averaging = instep.swarm.Averaging(local_steps=True, outer_lr=0.7, outer_momentum=0.9)
    options = {"scheduler": job.scheduler, "averaging": averaging, "target_batch_size": 60}
    with instep.Optimizer(job.optimizer(net), model=net, **options) as optimizer:
        if state is not None:
            net.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        while optimizer.local_epoch < epochs:
            nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step(batch_size=60)
            optimizer.zero_grad()
        return {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
