"""Kills, full disks and damaged parts: the live version stays whole, and the rerun indexes the same items."""

import errno
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from lookalike.io import local
from lookalike.model.encoder import Encoder
from tests.support.runs import assert_same_items, command

# Runs the command, and signals its own process group or process just after the named function returns.
_INTERRUPTED = """
import os, pkgutil, signal, sys, time
where, name, number = sys.argv[1].split(":")
module = pkgutil.resolve_name(f"lookalike.{where}")
function = getattr(module, name)
def interrupted(*arguments, **keywords):
    result = function(*arguments, **keywords)
    os.killpg(0, signal.SIGINT) if int(number) == signal.SIGINT else os.kill(os.getpid(), int(number))
    time.sleep(1)
    return result
setattr(module, name, interrupted)
del sys.argv[1]
from lookalike.cli import main
main()
"""
STAGES = {
    "plan": "plan.planning:find_pending",
    "embed": "store.parts.Parts:write",
    "train": "index.build:train",
    "merge": "index.build:merge",
    "tune": "index.build:tune",
    "gate": "gate.recall:check_hold",
    "upload": "io.storage:copy",
    "manifest": "store.versions.Versions:save",
    "record": "store.releases.Releases:append",
}


def survivors(marker):
    """Processes that inherited this test's TMPDIR."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(marker) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def started_afresh(code, *arguments, **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value}
    options = {"capture_output": True, "text": True, "start_new_session": True, "timeout": 300}
    return subprocess.run([sys.executable, "-c", code, *arguments], env=environment, **options)


def interrupt(python, shop, tmp_path, stage, number, **variables):
    scratch = tmp_path / "tmp"
    scratch.mkdir(exist_ok=True)
    arguments = [
        f"{STAGES[stage]}:{number.value}",
        "reindex",
        shop.catalogue,
        "--store",
        shop.store,
        "--shard-images=2",
    ]
    done = python(_INTERRUPTED, *arguments, TMPDIR=str(scratch), **variables)
    assert done.returncode == (130 if number == signal.SIGINT else -number), done.stderr
    assert "Traceback" not in done.stderr
    deadline = time.monotonic() + 60
    while survivors(scratch) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [process.cmdline() for process in survivors(scratch)] == []
    assert list(scratch.glob("lookalike-*")) == []


def assert_recovers(shop, tmp_path):
    command("download", shop.store, tmp_path / "copy")
    run = shop.reindex()
    names = [row["uri"] for row in shop.rows()]
    vectors = Encoder(shop.model).images([(shop.folder / name).read_bytes() for name in names])
    assert_same_items(shop.items(), dict(zip(names, vectors, strict=True)))
    return run


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
@pytest.mark.parametrize("stage", STAGES)
def test_an_interrupted_run_leaves_nothing_behind_and_resumes(shop, forked, tmp_path, stage, number):
    live = shop.first_night()["version"]
    shop.add(8)

    interrupt(forked, shop, tmp_path, stage, number)

    assert (shop.live() == live) == (stage != "record")
    last = command("status", shop.store, "--json", status=4).json["last_attempt"]
    assert last["outcome"] == ("killed" if number == signal.SIGKILL else "interrupted")
    embedded = assert_recovers(shop, tmp_path)["embedded"]
    assert embedded in {"plan": [8], "embed": range(7)}.get(stage, [0])


def test_the_embedded_prefect_server_dies_with_a_killed_run(shop, tmp_path, prefect_home):
    shop.first_night()
    shop.add(2)
    no_server = {"PREFECT_API_URL": "", "PREFECT_HOME": str(prefect_home)}
    interrupt(started_afresh, shop, tmp_path, "merge", signal.SIGKILL, **no_server)
    with closing(sqlite3.connect(prefect_home / "prefect.db")) as records:
        assert records.execute("SELECT state_type FROM flow_run").fetchall() == [("RUNNING",)]


@pytest.mark.parametrize("folder", ["runs", "vectors", "versions", "releases"])
def test_a_full_disk_is_one_line_and_the_live_version_stays(shop, tmp_path, monkeypatch, folder):
    live = shop.first_night()["version"]
    shop.add(4)
    staged = local._staged

    @contextmanager
    def full(path, **options):
        with staged(path, **options) as temporary:
            yield temporary
            if path.is_relative_to(Path(shop.store, folder)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    with monkeypatch.context() as patch:
        patch.setattr(local, "_staged", full)
        assert "No space left" in shop.reindex(status=1).splitlines()[-1]
    assert shop.live() == live
    assert_recovers(shop, tmp_path)


@pytest.mark.parametrize("damage", ["flip a vector's bit", "cut short", "empty", "remove"])
def test_a_damaged_vector_part_is_noticed_and_computed_again(shop, tmp_path, damage):
    shop.first_night("--shard-images", 20)
    part = min(Path(shop.store, "vectors").rglob("*.parquet"))
    data = bytearray(part.read_bytes())
    vector = next(at for each in shop.items().values() if (at := data.find(each.astype("<f2")[:2].tobytes())) > 0)
    data[vector] ^= 1
    part.write_bytes({"cut short": data[:-100], "empty": b""}.get(damage, data))
    if damage == "remove":
        part.unlink()
    shop.add(1)

    assert assert_recovers(shop, tmp_path)["embedded"] == 21
