"""The `lookalike` command: arguments in, results out, and the one place that turns errors into exits."""

import os
import sys
from typing import Annotated

import typer

from lookalike.cli import (
    building,
    demo,
    explain,
    exporting,
    forgetting,
    quality,
    reading,
    releasing,
    schedule,
    serving,
    similar,
    status,
)
from lookalike.cli.options import PlainFlags, PlainFlagsGroup
from lookalike.cli.output import printable, start_logging
from lookalike.cli.unattended import unattended
from lookalike.errors import LookalikeError, explained
from lookalike.io.locations import redact

app = typer.Typer(
    cls=PlainFlagsGroup,
    help="Embed an image catalogue, and publish a gated, versioned FAISS index of it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
_JOBS = building.reindex, building.backfill, building.rollout, quality.finetune, releasing.prune, forgetting.forget
for panel, commands in {
    "Build": [demo.demo, building.reindex, building.backfill, building.rollout, schedule.schedule],
    "Improve": [quality.finetune, quality.evaluate, quality.compare, quality.duplicates],
    "Release": [releasing.versions, releasing.promote, releasing.rollback, releasing.prune, forgetting.forget],
    "Watch": [status.status, explain.explain],
    "Use": [reading.download, reading.search, similar.similar, serving.serve, exporting.export],
}.items():
    for command in commands:
        app.command(cls=PlainFlags, rich_help_panel=panel)(unattended(command) if command in _JOBS else command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"lookalike {version('lookalike')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print Lookalike's version.")] = False,
) -> None:
    pass


def main() -> None:
    start_logging()
    try:
        app(prog_name="lookalike")
    except Exception as error:
        if os.environ.get("LOOKALIKE_TRACEBACK"):
            raise
        message = explained(error)
        if not isinstance(error, LookalikeError | OSError):
            message += " (LOOKALIKE_TRACEBACK=1 shows where)"
        print("error: " + printable(redact(" ".join(message.splitlines()))), file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
