"""The command that says whether last night ran, for a person or a monitor."""

import re
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from lookalike.cli.options import Argument, with_settings
from lookalike.cli.output import print_json, print_table, say
from lookalike.errors import UsageError
from lookalike.progress import ago, counted, dated
from lookalike.settings import Settings
from lookalike.store.store import Store

if TYPE_CHECKING:
    from lookalike.history.status import Status
    from lookalike.records.run import RunRecord

_NEEDS_A_PERSON = 4
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SPAN = r"(\d{1,6}(?:\.\d+)?) ?(sec(?:ond)?s?|min(?:ute)?s?|hours?|days?|weeks?|[smhdw]) ?"


@with_settings(Argument("store"))
def status(
    settings: Settings,
    max_age: Annotated[
        str, typer.Option(metavar="TIME", help="How old the last success may be, such as 90m, 26h or 8d.")
    ] = "26h",
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print metrics in Prometheus's format.")] = False,
) -> None:
    """Say whether last night ran, and what is live. Exits with 4 if something needs a person."""
    from lookalike.history.status import read_status

    found = read_status(Store(settings.location("store")), _parse_span(max_age))
    if prometheus:
        from lookalike.history.metrics import as_metrics

        print(as_metrics(found), end="")
    elif settings.json_output:
        print_json(found)
    else:
        _print_status(found)
    if not found.ok:
        raise typer.Exit(_NEEDS_A_PERSON)


def _parse_span(text: str) -> timedelta:
    typed = text.strip().lower()
    if not re.fullmatch(f"(?:{_SPAN}){{1,5}}", typed):
        raise UsageError(f"--max-age: expected a time with its unit, such as 90m, 26h or 8d; found {text!r}.")
    return timedelta(seconds=sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_SPAN, typed)))


def _print_status(found: Status) -> None:
    say(f"{found.store} {'is well' if found.ok else 'needs attention'}.")
    rows = [("Last attempt", _describe(found.last_attempt)), ("Last success", _describe(found.last_success))]
    if live := found.live:
        items = f"{counted(live.indexed, 'item')}, {live.rejected:,} rejected"
        rows.append(("Live", f"{live.version}: {items}" + (f", model {live.model}" if live.model else "")))
        changed = found.catalogue_changed
        rows.append(("Last change", _when(changed) if changed else "before the oldest version that is kept"))
    rows.append(("Hold", "yes, after a rollback" if found.held else "none"))
    unfetched = found.unfetched
    rows.append(("Not fetched", f"{counted(unfetched.items, 'item')}" if unfetched.items else "none"))
    rows += [("", str(host)) for host in unfetched.hosts if not (host.is_down and host.indexed)]
    others = [*found.running, *found.last_runs.values()]
    rows += [("Also", _describe(run)) for run in others if run not in (found.last_attempt, found.last_success)]
    print_table((f"  {name}", text) for name, text in rows)
    for problem in found.problems:
        say()
        say(problem.found)
        say(f"  {problem.remedy}")


def _describe(run: RunRecord | None) -> str:
    if run is None:
        return "none on record"
    outcome = f"running on {run.hostname}" if run.outcome == "running" else run.outcome
    return f"{_when(run.started)}: {run.job}, {outcome}" + (f", {run.version}" if run.version else "")


def _when(moment: datetime) -> str:
    return f"{dated(moment)} ({ago(moment)})"
