"""The `instep` command. It imports neither the job nor torch: each command does what it must."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from instep.cli import clip, doctor, run, verify, watch
from instep.errors import InstepError
from instep.events import printable


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Its class is click's or typer's own, by typer's version.
            takes_settings = any("--set" in parameter.opts for parameter in self.params)
            if takes_settings and type(error).__name__ == "NoSuchOption":
                vars(error)["message"] += ". A job's own options go as --set KEY=VALUE."
            raise


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (run.train, run.join, run.status, watch.watch, verify.verify, doctor.doctor):
    app.command(cls=_Command)(_command)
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
