"""CLIP on your own pictures and captions, exact at any batch size on any number of workers.

`job` and `evaluate` need instep's `clip` extra. `instep.recipes.clip.losses` needs only torch.
Every other module in here is private.
"""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from instep.recipes._settings import extra_needed

if TYPE_CHECKING:
    from instep.recipes.clip._evaluation import evaluate
    from instep.recipes.clip._job import job

__all__ = ["evaluate", "job"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _extra_needed():
        from instep.recipes.clip import _evaluation, _job
    return _job.job if name == "job" else _evaluation.evaluate


def _extra_needed() -> AbstractContextManager[None]:
    return extra_needed("CLIP", "clip")
