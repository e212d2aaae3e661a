"""Checks on the recipes' settings, and on the packages that they need."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import instep


def chosen(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        listed = ", ".join(choice for choice in choices if choice)
        raise instep.JobError(f"{name} must be one of {listed}, not {value!r}")
    return value


def require(name: str, value: object, fits: bool, wanted: str) -> None:
    if not fits:
        raise instep.JobError(f"{name} must be {wanted}, not {value}")


def check_rates(lr: float | None, warmup: int | None, weight_decay: float) -> None:
    require("lr", lr, lr is None or 0 < lr < math.inf, "above 0")
    require("warmup", warmup, warmup is None or warmup >= 0, "0 or more")
    require("weight_decay", weight_decay, 0 <= weight_decay < math.inf, "0 or more")


def path_of(place: str | os.PathLike[str] | None) -> str | None:
    return None if place is None else os.fspath(place)


@contextlib.contextmanager
def extra_needed(by: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        note = f'install instep with it, as in `pip install ".[{extra}]"`'
        raise instep.JobError(f"{by} needs {error.name}: {note}") from None
