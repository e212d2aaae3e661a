"""Checks on the recipes' settings."""

import os
from typing import Any

import instep


def chosen(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        listed = ", ".join(choice for choice in choices if choice)
        raise instep.JobError(f"{name} must be one of {listed}, not {value!r}")
    return value


def path_of(place: str | os.PathLike[str] | None) -> str | None:
    return None if place is None else os.fspath(place)
