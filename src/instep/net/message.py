"""The bases of all messages. They stand apart from the link so that pure logic can use them."""

from typing import Any

import msgspec


class Message(msgspec.Struct, tag=True, frozen=True):
    """Base of all that crosses a link."""


class Parcel(Message, frozen=True, kw_only=True):
    """A message with bytes of any length, which travel uncopied in frames of their own."""

    pieces: list[Any]
