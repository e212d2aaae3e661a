"""Telling a user how two descriptions of a job differ."""

from typing import Any


def difference(
    old: Any, new: Any, name: str = "", words: str = "was {}, and is now {}"
) -> str | None:
    """The first thing in which two descriptions of a job differ."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else f"{name} {words.format(old, new)}"
    # Which settings an optimizer or a scheduler has depends on the version of torch.
    lenient = name.startswith(("optimizer group ", "the scheduler's"))
    for key in [key for key in old if key in new] if lenient else old | new:
        if found := difference(old.get(key), new.get(key), f"{name} {key}".strip(), words):
            return found
    return None
