"""A run leaves one record however it ends, and the webhook hears of a command's failure once."""

import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

from lookalike.cli import building
from lookalike.errors import LookalikeError, RefusedError
from lookalike.history import recording, runs
from lookalike.history.recording import recorded
from lookalike.history.runs import Runs
from lookalike.store.store import Store
from tests.support.runs import command, snapshot

_TERMINATED = """
import signal
from lookalike.cli import building, main
building.prefect_flows = lambda settings: signal.raise_signal(signal.SIGTERM)
main()
"""
_STALLED = """
import sys
from lookalike.history.recording import recorded
from lookalike.store.store import Store
with recorded(Store(sys.argv[1]), "reindex"):
    print(flush=True)
    sys.stdin.read()
"""


def records(store):
    history = Runs(store)
    return list(history.newest_first(history.jobs()))


def failing_with(error):
    """A reindex then fails where it would start Prefect."""
    return mock.patch.object(building, "prefect_flows", side_effect=error)


def reindex(store, *options, status=1):
    return command("reindex", "photos", "--store", store.location, *options, status=status)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [(LookalikeError("no"), "failed"), (RefusedError("no"), "refused"), (KeyboardInterrupt(), "interrupted")],
)
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_command_records_only_what_its_flow_did_not(old, ran, error, outcome, has_begun):
    def flow(settings):
        ran(old, "published", 0)  # A rival's.
        with recorded(old, "reindex") if has_begun else nullcontext():
            raise error

    for _ in range(2):
        with failing_with(flow):
            reindex(old, status=(1, 3, 130))
    assert [run.outcome for run in records(old) if run.hostname != "far"] == [outcome] * 2


def test_a_record_holds_no_secret_and_no_images_address(old):
    addresses = "s3://shop/red-shoe.bin, https://ann:s3cret@cdn.test/red-shoe?token=s3cret and '/srv/my red-shoe.JPG'"
    with pytest.raises(LookalikeError), recorded(old, "reindex"):
        raise LookalikeError(f"Can't read {addresses} of /srv/caf\udce9/feed.csv.")
    assert records(old)[0].message == "Can't read s3://shop/…, https://cdn.test/… and '/…' of /srv/caf?/feed.csv."


@pytest.mark.parametrize("extension", ["jpg", "JFIF"])
def test_a_record_holds_no_id_that_is_an_images_path(old, extension):
    command("forget", old.location, "--id", f"shoes/red-shoe.{extension}", status=2)
    assert "has no photo with the id '/…'" in records(old)[0].message


def test_a_record_that_cannot_be_written_fails_no_run(old, caplog, monkeypatch):
    Path(old.at("history")).write_text("in the way")
    monkeypatch.setattr(recording.log, "handlers", [caplog.handler])
    monkeypatch.setattr(recording.log, "propagate", False)
    with recorded(old, "prune"):
        pass
    assert caplog.text.count("may be missing from `lookalike status`") == 1


def test_a_first_run_is_recorded_once_it_has_a_store_and_keeps_its_record_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "HEARTBEAT", timedelta(seconds=0.01))
    store = Store(str(tmp_path / "new"))
    with recorded(store, "reindex"):
        assert not Path(store.location).exists()
        store.prepare(single_writer=True)
        signs, deadline = set(), time.monotonic() + 120
        while len(signs) < 2:
            assert time.monotonic() < deadline
            signs |= {run.updated for run in records(store)}
            time.sleep(0.01)
    assert [run.outcome for run in records(store)] == ["done"]


def test_old_records_go_but_for_the_last_success_and_other_files(old, ran, monkeypatch):
    monkeypatch.setattr(runs, "KEPT_RUNS", 5)
    kept = [ran(old, "published", 900), ran(old, "done", 950, "prune")]
    stale = Path(Runs(old).stale_items(ran(old, "unchanged", 901)))
    stale.touch()
    Path(old.at("history", "notes.json")).touch()
    failures = [ran(old, "failed", hours) for hours in range(1, 40)]
    with recorded(old, "reindex"):
        pass
    assert records(old)[1:] == [*failures[:5], *kept]
    assert not stale.exists() and Path(old.at("history", "notes.json")).exists()


def test_a_killed_run_is_told_from_one_that_goes_on_and_the_next_run_reports_it(old, alerts):
    def last(status):
        return command("status", old.location, "--json", "--max-age", "99999d", status=status).json["last_attempt"]

    arguments = [sys.executable, "-c", _STALLED, old.location]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert last(status=0)["outcome"] == "running"
        process.kill()
    assert last(status=4)["outcome"] == "killed"
    with failing_with(LookalikeError("no")):
        reindex(old)
        reindex(old)
    assert [alert["state"] for alert in alerts] == ["Crashed", "Failed", "Failed"]


def test_sigterm_is_recorded_and_posted_and_still_ends_the_process(old, alerts):
    arguments = [sys.executable, "-c", _TERMINATED, "reindex", "photos", "--store", old.location]
    assert subprocess.run(arguments, check=False).returncode == -signal.SIGTERM
    assert [alert["state"] for alert in alerts] == ["Crashed"]
    assert [run.outcome for run in records(old)] == ["interrupted"]


def test_a_failure_before_prefect_starts_is_recorded_and_posted_through_a_hiccup(old, alerts, patient):
    alerts.answers = iter([503])
    with failing_with(LookalikeError("No <!channel> at https://feed.test/a.csv?token=s3cret")):
        reindex(old)
    [alert] = alerts
    assert alert["text"] == f"lookalike-reindex of {old}: Failed. No &lt;!channel&gt; at https://feed.test/a.csv"
    assert [run.outcome for run in records(old)] == ["failed"]
    assert not [path for path, content in snapshot(old.location).items() if b"s3cret" in content]


@pytest.mark.parametrize(("text", "is_recorded"), [("store = 'store'\nkeep = 'all'", True), ("store = ", False)])
def test_a_mistake_in_the_settings_file_is_posted(old, alerts, tmp_path, text, is_recorded):
    (tmp_path / "lookalike.toml").write_text(text)
    error = command("prune", "--config", tmp_path / "lookalike.toml", status=2).err
    assert [f"error: {alert['message']}\n" for alert in alerts] == [error]
    assert len(records(old)) == is_recorded


def test_a_webhook_that_refuses_hides_neither_the_error_nor_shows_its_url(old, alerts):
    alerts.answers = [404]
    with failing_with(LookalikeError("no")):
        assert reindex(old).err == "warning: The alert could not be sent: HTTP 404\nerror: no\n"


def test_a_dry_run_a_mistyped_store_and_ctrl_c_stay_quiet(old, alerts, tmp_path):
    before = snapshot(old.location)
    reindex(old, "--dry-run", "--index", "annoy", status=2)
    with failing_with(KeyboardInterrupt):
        reindex(Store(str(tmp_path / "stroe")), status=130)
    assert not alerts and snapshot(old.location) == before and not (tmp_path / "stroe").exists()
