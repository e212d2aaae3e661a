"""The `instep` command. It imports neither the job nor torch: each command does what it must."""

import sys
from typing import Annotated

import typer

from instep.cli import clip, doctor, run, verify, watch
from instep.errors import InstepError
from instep.events import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (run.train, run.join, run.status, watch.watch, verify.verify, doctor.doctor):
    app.command()(_command)
app.add_typer(clip.app, name="clip")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"instep {version('instep')}")
        raise typer.Exit


@app.callback()
def instep(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train one PyTorch model on many workers, to the same bits as on one."""


def main() -> None:
    try:
        # DeepSpeed's launcher puts this before the command, and says the same in LOCAL_RANK.
        own = sys.argv[1 + any(word.startswith("--local_rank=") for word in sys.argv[1:2]) :]
        app(own, prog_name="instep")
    except InstepError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
