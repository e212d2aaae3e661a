"""What programs may lean on is pinned in `surface.txt`. A released line must never leave it."""

from pathlib import Path

import surface

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_is_gone_or_has_changed():
    assert not PINNED - set(surface.lines())


def test_nothing_has_become_public_by_accident():
    assert not set(surface.lines()) - PINNED
