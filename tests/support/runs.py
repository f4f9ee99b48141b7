"""Running the product in tests: flows on one Prefect server for the session, and the command as a user calls it."""

import csv
import gc
import hashlib
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import lookalike
from lookalike.demo import draw_catalogue
from lookalike.io import storage
from lookalike.io.locations import is_local
from tests.support.servers import free_port


@contextmanager
def prefect_server(home, *options):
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
        *options,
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


@contextmanager
def using_prefect(home, *options):
    """Points this process, and those that it starts, at a new server."""
    from lookalike import flows  # noqa: F401  # isort: skip
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    EventsWorker.drain_all()  # It would stay connected to the server before.
    with (
        prefect_server(home, *options) as url,
        mock.patch.dict(os.environ, PREFECT_API_URL=url),
        temporary_settings({PREFECT_API_URL: url}),
    ):
        yield url
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture(scope="session")
def prefect(tmp_path_factory):
    """The session's server. Its background services would cost a third of each run, and only schedules need them.

    Without them it drops events, so it is sent none.
    """
    with using_prefect(home := tmp_path_factory.mktemp("prefect"), "--no-services") as url:
        from prefect.events.worker import EventsWorker
        from prefect.settings import PREFECT_API_URL

        def send_elsewhere(worker, event, send=EventsWorker.send):
            if PREFECT_API_URL.value() != url:
                send(worker, event)

        unused = tmp_path_factory.getbasetemp() / "unused-prefect.db"
        with closing(sqlite3.connect(home / "prefect.db")) as source, closing(sqlite3.connect(unused)) as copy:
            source.backup(copy)
        gc.freeze()
        with mock.patch.object(EventsWorker, "send", send_elsewhere):
            yield url


@pytest.fixture
def prefect_home(prefect, tmp_path_factory):
    """A home for another server. Its empty database is ready, which halves the server's start."""
    home = tmp_path_factory.mktemp("prefect")
    shutil.copy(tmp_path_factory.getbasetemp() / "unused-prefect.db", home / "prefect.db")
    return home


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@cache
def _parser():
    """Typer would read the signatures of all the commands again for each call."""
    from typer.main import get_command

    from lookalike.cli import app

    return get_command(app)


def command(*arguments, status=0):
    """Run `lookalike` in this process, and check that its exit status is `status`, or one of several."""
    from lookalike.cli import main

    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["lookalike", *map(str, arguments)]),
        mock.patch("typer.main.get_command", return_value=_parser()),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exit_,
    ):
        main()
    assert (exit_.value.code or 0) in np.atleast_1d(status), err.getvalue()
    return Outcome(exit_.value.code or 0, out.getvalue(), err.getvalue())


def spawn(*arguments, **options):
    """Start `lookalike` as a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "lookalike", *map(str, arguments)], **pipes | options)


def picture(*seed):
    """A PNG of coloured blocks, different for every seed."""
    blocks, buffer = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(blocks).resize((64, 64), Image.Resampling.NEAREST).save(buffer, "PNG")
    return buffer.getvalue()


def write_vectors(path, vectors, ids):
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pq.write_table(pa.table({"id": list(ids), "vector": column}), path)


def assert_same_items(found, expected):
    assert found.keys() == expected.keys()
    assert min(float(found[name] @ expected[name]) for name in expected) > 0.999


def damage(location, how, at=0.4):
    """`remove` a stored file, `cut` it short or `flip` a bit, `at` a share of its length. Its links share that."""
    location = str(location)
    if how == "remove":
        return storage.delete(location)
    data = bytearray(storage.read_bytes(location))
    place = int(at * len(data))
    data = data[:place] if how == "cut" or not data else data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
    return Path(location).write_bytes(data) if is_local(location) else storage.write_bytes(location, bytes(data))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusing(summary):
    """The rules that a run's JSON says have failed, as `check: rule`."""
    return [f"{each['check']}: {each['rule']}" for each in summary["findings"] if not each["passed"]]


@dataclass
class Shop:
    """A drawn catalogue, and the place for its store."""

    folder: Path
    store: str
    model: Path
    first_nights: Path | None = None
    """Where tests share their `first_night`."""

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

    def first_night(self, *options, with_queries=False):
        """`reindex`, for a test of what follows it. Shops that have the same files each get a copy of one run's work.

        A store knows its catalogue by its path, so the shop moves to where that run was. Patch nothing before this.
        """
        assert not Path(self.store).exists()
        files = sorted((path.relative_to(self.folder), data) for path, data in snapshot(self.folder).items())
        asked = repr((files, self.model, options, with_queries))
        kept = self.first_nights / hashlib.sha256(asked.encode()).hexdigest()
        drawn, place = self.folder, self.first_nights / "in-use"
        self.folder, self.store = place / "shop", str(place / "store")
        if not kept.exists():
            shutil.rmtree(place, ignore_errors=True)
            shutil.copytree(drawn, self.folder)
            summary = self.reindex(*options, *(("--queries", self.queries) if with_queries else ()))
            (place / "summary.json").write_text(json.dumps(summary))
            place.rename(kept)
        shutil.rmtree(drawn)
        shutil.rmtree(place, ignore_errors=True)
        shutil.copytree(kept, place)
        return json.loads((place / "summary.json").read_text())

    def add(self, count, seed=1, label="extra"):
        """Add new pictures to the catalogue, and return their ids."""
        ids = [f"images/extra-{seed}-{number}.png" for number in range(count)]
        for number, name in enumerate(ids):
            (self.folder / name).write_bytes(picture(seed, number))
        self.write([*self.rows(), *({"uri": name, "label": label, "category": label} for name in ids)])
        return ids

    def items(self):
        """The live version's vectors, by id."""
        searcher = lookalike.open(self.store)
        ids = searcher.items["id"].to_pylist()
        return dict(zip(ids, searcher.index.reconstruct(np.arange(len(ids))), strict=True))

    def rejected(self):
        table = pq.read_table(lookalike.open(self.store).folder / "rejected.parquet")
        return dict(zip(table["id"].to_pylist(), table["reason"].to_pylist(), strict=True))

    def live(self):
        listed = command("versions", self.store, "--json").json
        return next((version["version"] for version in listed if version["status"] == "live"), None)


@pytest.fixture(scope="session")
def _drawings(tmp_path_factory):
    draw_catalogue(folder := tmp_path_factory.mktemp("drawings"), labels=6, per_label=10, size=64)
    return folder


@pytest.fixture
def shop(tmp_path, tmp_path_factory, _drawings, tiny_model, prefect, monkeypatch):
    """Sixty small drawings of six products, and twelve queries."""
    shutil.copytree(_drawings, tmp_path / "shop", copy_function=shutil.copyfile)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # A run waits for eighty, which only a power cut could tell.
    return Shop(tmp_path / "shop", str(tmp_path / "store"), tiny_model, tmp_path_factory.getbasetemp() / "first-nights")
