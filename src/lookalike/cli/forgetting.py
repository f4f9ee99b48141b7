"""The command that takes photos down."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from lookalike.cli.options import Argument, with_settings
from lookalike.cli.output import print_json, say
from lookalike.errors import DamagedError
from lookalike.progress import counted, log
from lookalike.settings import Settings
from lookalike.store.store import Store

if TYPE_CHECKING:
    from lookalike.forgetting.replacing import Replacement
    from lookalike.forgetting.takedown import ForgetSummary

_SHOWN_IDS = 10


@with_settings(Argument("store"), "single_writer", "memory")
def forget(
    settings: Settings,
    id: Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="The photo of this item.")] = None,
    uri: Annotated[list[str] | None, typer.Option("--uri", metavar="URI", help="The photo at this address.")] = None,
    image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="The photo that has these bytes.")] = None,
    version: Annotated[
        str | None, typer.Option("--version", help="Look --id and --uri up in this version, not the live one.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed, and change nothing.")] = False,
) -> None:
    """Take photos down: out of the live index at once, out of the store, and out of every later run.

    Each option may be repeated. With none, it finishes the takedowns that were cut short.
    """
    from lookalike.forgetting import takedown
    from lookalike.forgetting.naming import Request
    from lookalike.history.recording import recorded

    with nullcontext() if dry_run else recorded(Store(settings.location("store")), "forget"):
        summary = takedown.forget(settings, Request(id or [], uri or [], image or [], version), dry_run=dry_run)
        (print_json if settings.json_output else _print)(summary)
        _warn(summary)
        for each in summary.versions:
            if each.version == summary.live and each.outcome != "replaced":
                raise DamagedError(
                    f"The live version, {each.version}, is {each.outcome}, so the photo can't be taken out of it. "
                    "Roll back or reindex, and then run this again."
                )


def _print(summary: ForgetSummary) -> None:
    blocked, removed = ("Would block", "Would remove") if summary.dry_run else ("Blocked", "Removed")
    files = counted(len(summary.files), "other place")
    for photo in summary.photos:
        say(f"{'Already blocked' if photo.was_blocked else blocked}: {photo.name} (content {photo.hash})")
    for each in summary.versions:
        say(_describe(each, removed))
    say(f"{removed} {counted(summary.vectors, 'stored vector')}, and traces in {files}.")
    for model in summary.models:
        say(f"Trained on it: {model.name} ({model.fingerprint}){', the live model' if model.is_live else ''}")
    say(
        "Only fine-tuning again, from the base model, undoes that."
        if summary.models
        else "No stored model was trained on it."
    )
    if summary.live and not summary.dry_run:
        say(
            f"{summary.live} is live{', and still on hold' if summary.held else ''}. Download it wherever it is served."
        )


def _describe(each: Replacement, removed: str) -> str:
    name = f"{each.version}{' (live)' if each.is_live else ''}"
    if each.outcome != "replaced":
        return f"{name} is {each.outcome}" if each.is_live else f"{removed} {name} as a whole: it is {each.outcome}"
    line = f"{removed} {counted(len(each.ids), 'item') if each.ids else 'traces'} from {name}"
    line += f", which is now {each.successor}" if each.successor else ""
    if each.is_live and each.ids:
        line += f": {', '.join(each.ids[:_SHOWN_IDS])}{', …' if len(each.ids) > _SHOWN_IDS else ''}"
    return line


def _warn(summary: ForgetSummary) -> None:
    for photo in summary.photos:
        if not (photo.was_stored or photo.was_blocked):
            log.warning(
                "Nothing in the store has the bytes of %s. A copy that was saved again has other bytes: "
                "find its item with `lookalike search --image`, and give --id.",
                photo.name,
            )
        for version in photo.other_photos:
            log.warning(
                "%s has another photo in %s, which stays. To take that down, add --version %s",
                photo.name,
                version,
                version,
            )
    if summary.running_jobs:
        log.warning(
            "Another job is running. It won't publish the photo, and clears its own files when it ends. "
            "Should it be killed first, run this again."
        )
