"""Figures as the performance page has them."""

import statistics
from collections.abc import Iterable, Sequence


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    """The median, with the range in brackets."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Of runs that followed each other, and so had the machine in much the same mood."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def rate(ends: Sequence[float], warm_up: int) -> float:
    """Steps a second, from the times at which they ended."""
    return (len(ends) - warm_up) / (ends[-1] - ends[warm_up - 1])


def head(*columns: str) -> None:
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def verdict(met: Iterable[bool]) -> None:
    raise SystemExit(0 if all(list(met)) else 1)
