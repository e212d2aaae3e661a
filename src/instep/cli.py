"""The `instep` command. It never imports the job, or torch: the workers do."""

import os
import secrets
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from instep.errors import InstepError
from instep.events import printable
from instep.launch.settings import split_settings
from instep.launch.source import RECIPES, find_source
from instep.sync.options import DEFAULT_TIMEOUT, Options

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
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


@app.command()
def train(
    job: Annotated[
        str, typer.Argument(metavar="JOB", help=f"A job file, or a recipe: {', '.join(RECIPES)}.")
    ],
    workers: Annotated[
        int | None, typer.Option(metavar="N", show_default="one per GPU, else one per core")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The run folder. The same command on the same folder resumes.",
            show_default="a new folder under runs/",
        ),
    ] = None,
    strategy: Annotated[str, typer.Option(metavar="NAME", help="How to train.")] = "sync",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="An argument for the job function."),
    ] = None,
    threads: Annotated[
        int, typer.Option(metavar="N", help="Per worker. Can change the result's last bits.")
    ] = 1,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Replace a worker that is silent this long.")
    ] = DEFAULT_TIMEOUT,
    checkpoint_every: Annotated[
        int | None,
        typer.Option(metavar="STEPS", help="Besides every five minutes, Ctrl-C and the end."),
    ] = None,
) -> None:
    """Train a job, and print the digest of its weights."""
    from instep.sync.run import Run

    source = find_source(job, split_settings(settings or []))
    options = Options(
        workers=workers,
        out=out or _new_folder(job),
        strategy=strategy,
        threads=threads,
        timeout=timeout,
        checkpoint_every=checkpoint_every,
    )
    Run(source, options).execute()


def _new_folder(job: str) -> Path:
    runs = Path("runs") if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    return runs / f"{Path(job).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def main() -> None:
    try:
        app(prog_name="instep")
    except InstepError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
