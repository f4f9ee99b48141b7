"""The commands that embed and build: reindex, rollout and backfill."""

from typing import TYPE_CHECKING, Annotated

import typer

from lookalike.cli.options import Argument, Fit, Model, with_settings
from lookalike.cli.output import print_json, say
from lookalike.cli.running import prefect_flows
from lookalike.cli.summary import print_plan, print_summary, timing
from lookalike.records.summary import CandidateRefusedError, RunSummary
from lookalike.settings import Settings
from lookalike.settings.catalogue import CatalogueSettings
from lookalike.settings.gate import GateSettings
from lookalike.settings.index import IndexSettings
from lookalike.settings.run import BackfillSettings, ReEmbedSettings, WorkerSettings

if TYPE_CHECKING:
    from lookalike.plan.planning import Kind

DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and change nothing.")]
_RUN = (Argument("catalogue"), "store", "queries", "stage", "sample", "single_writer")
_SLICES = (IndexSettings, CatalogueSettings, WorkerSettings, ReEmbedSettings, GateSettings)


@with_settings(*_RUN, *_SLICES)
def reindex(settings: Settings, model: Model = None, fit: Fit = None, dry_run: DryRun = False) -> None:
    """Embed what changed, build the index, gate it and publish it. This is the nightly job."""
    (_print_plan if dry_run else build_and_report)(settings, "reindex", model, fit)


@with_settings(*_RUN, *_SLICES)
def rollout(settings: Settings, model: Model = None, fit: Fit = None, dry_run: DryRun = False) -> None:
    """Measure a model against the live one, and switch model and index together, or refuse."""
    (_print_plan if dry_run else build_and_report)(settings, "rollout", model, fit)


@with_settings(
    Argument("catalogue"),
    "store",
    "single_writer",
    "device",
    "memory",
    BackfillSettings,
    CatalogueSettings,
    WorkerSettings,
)
def backfill(settings: Settings, model: Model = None, fit: Fit = None, dry_run: DryRun = False) -> None:
    """Embed ahead of need, in bounded slices. Each run continues where the last stopped, and publishes nothing."""
    if dry_run:
        return _print_plan(settings, "backfill", model, fit)
    flows = prefect_flows(settings)
    summary = flows.backfill(settings, model, fit)
    if settings.json_output:
        return print_json(summary)
    unreachable = f", of which {summary.unreachable:,} could not be fetched" if summary.unreachable else ""
    say(f"Embedded {summary.embedded:,} photos with model {summary.model}. {summary.remaining:,} remain{unreachable}.")
    device = f", on {summary.device} in {summary.precision}" if summary.device else ""
    return say(f"Took {timing(summary.seconds, summary.limited_by)}{device}")


def build_and_report(settings: Settings, kind: Kind, model: str | None, fit: Fit) -> RunSummary:
    report = print_json if settings.json_output else print_summary
    try:
        flows = prefect_flows(settings)
        summary = getattr(flows, kind)(settings, model, fit)
    except CandidateRefusedError as refusal:
        report(refusal.summary)
        raise
    report(summary)
    return summary


def _print_plan(settings: Settings, kind: Kind, model: str | None, fit: Fit) -> None:
    from lookalike.gate.dry_run import dry_run

    (print_json if settings.json_output else print_plan)(dry_run(settings, kind, model, fit))
