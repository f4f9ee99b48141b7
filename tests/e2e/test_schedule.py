"""`lookalike schedule` against a real Prefect server, with real runs in processes of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
import urllib3

from lookalike.demo import draw_catalogue
from tests.support.models import make_tiny_model
from tests.support.runs import command, free_port, spawn, using_prefect
from tests.support.servers import QuietHandler

SECRET = "hunter2-hunter2"
EVERY_TEN_SECONDS = "* * * * * */10"
slow = pytest.mark.skipif(not os.environ.get("TEST_SLOW"), reason="set TEST_SLOW=1 to run this twelve-minute test")


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.5)
    return result


class Api:
    def __init__(self, scheduled):
        self.url, self.names = scheduled["api_url"], list(scheduled["deployments"])
        self.login_file = scheduled.get("login_file") and Path(scheduled["login_file"])
        self.login = self.login_file and self.login_file.read_text()

    def __call__(self, path, body=None, method=None):
        # The server answers 503 while its SQLite database is locked, and expects clients to try again.
        retries = urllib3.Retry(8, status_forcelist=[503], allowed_methods=None, backoff_factor=0.25)
        method = method or ("GET" if body is None else "POST")
        headers = urllib3.make_headers(basic_auth=self.login)
        response = urllib3.request(method, self.url + path, json=body, headers=headers, retries=retries, timeout=120)
        assert response.status < 300, response.data
        return json.loads(response.data or "null")

    def deployment(self, job):
        return self("/deployments/name/" + next(name for name in self.names if job in name.split("/")[0]))

    def runs(self, job, *states):
        wanted = {"deployments": {"id": {"any_": [self.deployment(job)["id"]]}}}
        return self("/flow_runs/filter", wanted | {"flow_runs": {"state": {"type": {"any_": states}}}})

    def start(self, job):
        return self(f"/deployments/{self.deployment(job)['id']}/create_flow_run", {})["id"]

    def end_of(self, run):
        states = iter(lambda: self(f"/flow_runs/{run}")["state_type"], None)
        return until(lambda: {next(states)} - {"SCHEDULED", "PENDING", "RUNNING"}).pop()

    def model_ready(self, store, model):
        event = {"event": "lookalike.model.ready", "resource": {"prefect.resource.id": f"lookalike.store.{store}"}}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self("/events", [event | {"id": str(uuid.uuid4()), "occurred": now, "payload": {"model": str(model)}}])


@pytest.fixture
def site(tmp_path, tiny_model, serve):
    """A settings file with relative paths, a catalogue behind a signed URL that can stall, and a webhook."""
    folder = tmp_path / "site"
    draw_catalogue(folder, labels=6, per_label=5, size=64)
    (folder / "seed").symlink_to(tiny_model)
    alerts, flowing, stalled = [], threading.Event(), threading.Event()
    flowing.set()

    class Catalogue(QuietHandler):
        def send_head(self):
            if not flowing.is_set():
                stalled.set()
                flowing.wait()
            return self.send_error(403) if ".csv" in self.path and SECRET not in self.path else super().send_head()

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))) | {"path": self.path})
            self.wfile.write(b"HTTP/1.0 204 No Content\r\n\r\n")

    fixed = {
        "catalogue": f"{serve(folder, Catalogue)}/catalogue.csv?token={SECRET}",
        "alert_webhook": f"{serve(handler=Webhook)}/{SECRET}",
        **{"store": "store", "queries": "queries.csv", "model": "seed", "loaders": 1},
        **{"reindex_cron": "never", "prune_cron": "never"},
    }

    def configure(**values):
        lines = [f"{key} = {json.dumps(value)}" for key, value in (fixed | values).items()]
        (folder / "lookalike.toml").write_text("\n".join(lines))
        return ["schedule", "--config", folder / "lookalike.toml", "--json"]

    def alert(state):
        return next((alert for alert in alerts if alert["state"] == state), None)

    yield SimpleNamespace(store=folder / "store", configure=configure, alert=alert, flowing=flowing, stalled=stalled)
    flowing.set()


def kill_tree(process):
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()


@contextmanager
def running(start, log):
    """A long-lived process that logs to a file, and that goes, with its children, when the block ends."""
    with log.open("a") as file:
        process = start(stderr=file, cwd=log.parent)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(psutil.Process(process.pid))
        process.wait()
        print(log.read_text())


@contextmanager
def serving(arguments, tmp_path, home=None, **variables):
    """`lookalike schedule` with no server configured, and by default with a Prefect that has never been used."""
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    env |= {"PREFECT_HOME": str(home or tmp_path / "home"), "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    env |= {"PREFECT_CLIENT_MAX_RETRIES": "1"} | variables
    start = partial(spawn, *arguments, "--server-port", free_port(), env=env, start_new_session=True)
    with running(start, tmp_path / "schedule.log") as process:
        yield process, Api(json.loads("".join(iter(lambda: process.stdout.readline() or "}\n", "}\n")) + "}"))


def is_listening(api):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(api.url).port)) == 0


def published(store):
    return [version["status"] for version in command("versions", store, "--json").json]


@pytest.fixture
def scheduler(prefect_home, monkeypatch):
    """A server with its scheduler and automations.

    The scheduler may write the runs of a schedule just after that was removed, so it plans only a few ahead.
    """
    monkeypatch.setenv("PREFECT_SERVER_SERVICES_SCHEDULER_MAX_RUNS", "3")
    monkeypatch.setenv("PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS", "10")
    with using_prefect(prefect_home) as url:
        yield url


def test_a_work_pool_backfills_publishes_rolls_out_alerts_and_outlives_a_killed_run(site, scheduler, tmp_path):
    pool = f"pool-{uuid.uuid4().hex[:8]}"
    arguments = site.configure(work_pool=pool, backfill_cron=EVERY_TEN_SECONDS, backfill_max_images=20)
    assert "has no work pool" in command(*arguments, status=2).err
    Api({"api_url": scheduler, "deployments": []})("/work_pools/", {"name": pool, "type": "process"})
    start = [sys.executable, "-m", "prefect", "worker", "start", "--pool", pool, "--prefetch-seconds", "0"]
    env = os.environ | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    with running(partial(subprocess.Popen, start, env=env), tmp_path / "worker.log") as worker:
        api = Api(command(*arguments).json)
        try:
            # Thirty images, twenty a run.
            until(lambda: len(api.runs("backfill", "COMPLETED")) >= 2)
            assert published(site.store) == []

            command(*site.configure(work_pool=pool, reindex_cron=EVERY_TEN_SECONDS))
            assert api.deployment("backfill")["schedules"] == []
            until(lambda: api.runs("reindex", "COMPLETED"))
            watching = {each["id"] for each in api("/automations/filter", {}) if "roll out" not in each["name"]}
            command(*site.configure(work_pool=pool))
            assert watching < {each["id"] for each in api("/automations/filter", {})}
            assert published(site.store) == ["live"]
            [manifest] = site.store.glob("versions/*/manifest.json")
            assert json.loads(manifest.read_text())["counts"].items() >= {"indexed": 30, "reused": 30}.items()

            # Twelve queries can't show that a model is no worse, so the gate refuses it.
            model = make_tiny_model(tmp_path / "next", seed=1)
            api.model_ready(f"{site.store}-of-another-team", tmp_path / "not-ours")
            api.model_ready(site.store, model)
            refusal = until(lambda: site.alert("Failed"))
            [rollout] = api.runs("rollout", "SCHEDULED", "PENDING", "RUNNING", "FAILED", "COMPLETED")
            assert (rollout["parameters"]["model"], rollout["id"]) == (str(model), refusal["flow_run"])
            assert "was refused" in refusal["text"] and refusal["path"] == f"/{SECRET}"
            assert sorted(published(site.store)) == ["live", "refused"]

            until(lambda: not any(api.runs(job, "SCHEDULED", "PENDING", "RUNNING") for job in ("reindex", "backfill")))
            site.flowing.clear()
            held = api.start("reindex")
            until(site.stalled.is_set)
            assert api.end_of(api.start("reindex")) == "CANCELLED"
            children = psutil.Process(worker.pid).children(recursive=True)
            kill_tree(next(child for child in children if child.environ().get("PREFECT__FLOW_RUN_ID") == held))
            site.flowing.set()
            assert until(lambda: site.alert("Crashed"))["flow_run"] == held
            assert api.end_of(api.start("reindex")) == "COMPLETED"
            assert api.end_of(api.start("prune")) == "COMPLETED"
            assert "concurrency limit" in until(lambda: site.alert("Cancelled"))["message"]

            for kind in ("deployments", "flow_runs", "task_runs", "automations", "logs", "artifacts", "events"):
                assert SECRET not in json.dumps(api(f"/{kind}/filter", {})), kind
        finally:
            for job in ("reindex", "backfill", "prune", "rollout"):
                api(f"/deployments/{api.deployment(job)['id']}", method="DELETE")


def test_with_no_server_configured_one_is_started_restarted_and_stopped(site, tmp_path):
    with serving(site.configure(reindex_cron=EVERY_TEN_SECONDS), tmp_path) as (process, api):
        assert urlsplit(api.url).hostname == "127.0.0.1"
        assert api("/admin/settings")["server"]["analytics_enabled"] is False
        response = urllib3.request("GET", f"{api.url}/health", headers={"Origin": "https://elsewhere.test"}, timeout=60)
        assert response.status == 200 and "Access-Control-Allow-Origin" not in response.headers

        until(lambda: api.runs("reindex", "COMPLETED"))
        assert published(site.store) == ["live"]
        assert SECRET not in json.dumps(api("/deployments/filter", {}))

        site.flowing.clear()
        until(site.stalled.is_set)
        [interrupted] = api.runs("reindex", "RUNNING")
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 0
        assert not is_listening(api)

    with serving(site.configure(), tmp_path) as (process, api):
        assert api(f"/flow_runs/{interrupted['id']}")["state_type"] in {"CANCELLED", "CRASHED"}

        site.flowing.set()
        [server] = [child for child in psutil.Process(process.pid).children() if "full" in child.cmdline()]
        server.kill()
        until(lambda: not server.is_running() and is_listening(api))
        assert api.end_of(api.start("prune")) == "COMPLETED"

        process.kill()
        until(lambda: not is_listening(api))


def status_without_login(url):
    return urllib3.request("POST", f"{url}/deployments/filter", json={}, timeout=60).status


def test_the_local_server_has_a_password_that_only_its_user_can_read_and_use(site, tmp_path, prefect_home):
    arguments = site.configure()
    with serving(arguments, tmp_path, prefect_home) as (_, api):
        assert status_without_login(api.url) == 401
        assert api.login_file.stat().st_mode & 0o777 == 0o600
        assert urllib3.request("GET", api.url.replace("/api", "/ui-settings"), timeout=60).json()["auth"] == "BASIC"

        env = os.environ | {"PREFECT_HOME": str(prefect_home), "PREFECT_API_URL": api.url}
        other = spawn("reindex", "--config", arguments[2], env=env)
        assert other.communicate()[0] and other.returncode == 0
        assert [run["state_type"] for run in api("/flow_runs/filter", {})] == ["COMPLETED"]

        # An event starts a run, whose failure sends an alert: the runner and both kinds of automation get in.
        api.model_ready(site.store, tmp_path / "no-such-model")
        assert until(lambda: site.alert("Failed"))["flow"] == "lookalike-rollout"
        shown = json.dumps([api("/admin/settings"), api("/flow_runs/filter", {}), api("/logs/filter", {})])
        assert api.login not in shown + (tmp_path / "schedule.log").read_text()


def test_a_users_own_login_wins(site, tmp_path, prefect_home):
    with serving(site.configure(), tmp_path, prefect_home, PREFECT_SERVER_API_AUTH_STRING="ann:own") as (_, api):
        assert api.login_file is None and status_without_login(api.url) == 401
        api.login = "ann:own"
        assert len(api("/deployments/filter", {})) == 4


def test_the_embedded_server_of_other_commands_has_a_password(site, tmp_path, prefect_home):
    def server_url():
        for child in psutil.Process(process.pid).children():
            if "embedded" in child.cmdline() and (
                ports := [at for at in child.net_connections() if at.status == "LISTEN"]
            ):
                return f"http://127.0.0.1:{ports[0].laddr.port}/api"
        return None

    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    env |= {"PREFECT_HOME": str(prefect_home), "LOOKALIKE_PATIENCE_S": "300"}
    site.flowing.clear()
    with running(partial(spawn, "reindex", "--config", site.configure()[2], env=env), tmp_path / "run.log") as process:
        assert status_without_login(until(server_url)) == 401
        site.flowing.set()
        assert process.wait(240) == 0
    assert published(site.store) == ["live"]


@slow
def test_after_a_power_cut_the_slot_comes_free_and_the_dead_run_is_reported(site, tmp_path):
    arguments = site.configure(reindex_cron="* * * * *")
    site.flowing.clear()
    with serving(arguments, tmp_path) as (_, api):
        until(site.stalled.is_set)
        [dead] = api.runs("reindex", "RUNNING")
        time.sleep(10)  # Lets the run's first events reach the server.
    site.flowing.set()

    with serving(arguments, tmp_path) as (_, api):
        until(lambda: api.runs("reindex", "COMPLETED"), seconds=900)
        assert published(site.store) == ["live"]
        assert until(lambda: site.alert("Crashed"), seconds=900)["flow_run"] == dead["id"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"reindex_cron": "nightly"}, "reindex_cron: expected a cron line"),
        ({"prune_cron": "0 2 * * *", "timezone": "Mars/Olympus"}, "timezone: expected a name"),
        ({"alert_webhook": f"hooks.test/{SECRET}"}, "alert_webhook: expected a URL"),
        ({"backfill_model": f"https://me:{SECRET}@models.test/a"}, "backfill_model holds a credential"),
    ],
)
def test_a_bad_setting_is_refused_before_any_server_is_needed(site, values, message):
    error = command(*site.configure(**values), status=2).err
    assert message in error and SECRET not in error
