"""Running the product in tests: flows on one Prefect server for the session, and the command as a user calls it."""

import csv
import io
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from lookalike.demo import draw_catalogue


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def prefect_server(home):
    """A real `prefect server` on loopback; yields its API's URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    command = [
        sys.executable,
        "-m",
        "prefect",
        "server",
        "start",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--no-ui",
    ]
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | {"PREFECT_HOME": str(home)}, stdout=log, stderr=log)
    try:
        while True:
            assert server.poll() is None, (home / "server.log").read_text()
            with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                break
            time.sleep(0.2)
        yield url
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def prefect(tmp_path_factory):
    """Points this process, and those that it starts, at the session's server."""
    import lookalike.flows  # noqa: F401  # isort: skip
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with (
        prefect_server(tmp_path_factory.mktemp("prefect")) as url,
        mock.patch.dict(os.environ, PREFECT_API_URL=url),
        temporary_settings({PREFECT_API_URL: url}),
    ):
        yield url
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*arguments, status=0):
    """Run `lookalike` in this process, and check its exit status."""
    from lookalike.cli import main

    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["lookalike", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exit_,
    ):
        main()
    assert (exit_.value.code or 0) == status, err.getvalue()
    return Outcome(status, out.getvalue(), err.getvalue())


def spawn(*arguments, **options):
    """Start `lookalike` as a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "lookalike", *map(str, arguments)], **pipes | options)


@dataclass
class Shop:
    """A drawn catalogue, and the place for its store."""

    folder: Path
    store: str
    model: Path

    @property
    def catalogue(self):
        return self.folder / "catalogue.csv"

    @property
    def queries(self):
        return self.folder / "queries.csv"

    def rows(self):
        with self.catalogue.open(newline="") as file:
            return list(csv.DictReader(file))

    def write(self, rows):
        with self.catalogue.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)

    def run(self, name, *options, status=0):
        """A command that takes the catalogue and the store; returns its JSON. `model` seeds the store."""
        with mock.patch.dict(os.environ, LOOKALIKE_MODEL=str(self.model)):
            outcome = command(name, self.catalogue, "--store", self.store, "--json", *options, status=status)
        return outcome.json if outcome.out else outcome.err

    def reindex(self, *options, status=0):
        return self.run("reindex", *options, status=status)

    def live(self):
        listed = command("versions", self.store, "--json").json
        return next((version["version"] for version in listed if version["status"] == "live"), None)


@pytest.fixture
def shop(tmp_path, tiny_model, prefect):
    """Sixty small drawings of six products, and twelve queries."""
    draw_catalogue(tmp_path / "shop", labels=6, per_label=10, size=64)
    return Shop(tmp_path / "shop", str(tmp_path / "store"), tiny_model)
