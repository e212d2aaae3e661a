"""Train one PyTorch model on uneven workers that come and go, to the same bits as on one.

The names below are the public API. Every module but `instep.recipes` is private.
"""

from instep.api import Result, evaluate, join, predict, train
from instep.errors import InstepError, JobError, RunError
from instep.job import BatchLoss, EarlyStopping, Job, Loss

__all__ = [
    "BatchLoss",
    "EarlyStopping",
    "InstepError",
    "Job",
    "JobError",
    "Loss",
    "Result",
    "RunError",
    "evaluate",
    "join",
    "predict",
    "train",
]
