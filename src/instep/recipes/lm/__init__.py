"""A causal language model of `transformers`, trained or fine-tuned on your own text.

`job` needs instep's `lm` extra. Every module in here is private.
"""

from typing import TYPE_CHECKING, Any

from instep.recipes._settings import extra_needed

if TYPE_CHECKING:
    from instep.recipes.lm._job import job

__all__ = ["job"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with extra_needed("the lm recipe", "lm"):
        from instep.recipes.lm import _job
    return _job.job
