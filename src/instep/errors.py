"""The errors that instep raises, and how an error in a user's code is put into words."""

import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parent


class InstepError(Exception):
    """Base of instep's errors. The message is written for the user and names the cause."""


class JobError(InstepError, ValueError):
    """The job, or an option that came with it, cannot be run as it is."""


class RunError(InstepError, RuntimeError):
    """A run could not start or go on."""


class TaintedError(RunError):
    """The run's state is at fault, and is not worth a checkpoint."""


def describe(error: BaseException) -> str:
    """The message of one of our errors, or the traceback of any other from the user's code on."""
    if isinstance(error, InstepError):
        return str(error)
    frames = error.__traceback__
    while frames is not None and _is_plumbing(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _is_plumbing(filename: str) -> bool:
    return filename.startswith("<frozen") or Path(filename).is_relative_to(_PACKAGE)
