import gc
import shutil
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

import pytest

import lookalike
from lookalike import following
from lookalike.errors import DamagedError, LookalikeError, UsageError
from lookalike.model import encoder
from lookalike.store.item_table import ItemTable
from tests.support.runs import damage

NEVER = 3600


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def holds(*words):
    """Whether this process has a file mapped or open with all these words in its path."""
    paths = Path("/proc/self/maps").read_text().splitlines()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            paths.append(str(link.readlink()))
    return any(all(word in path for word in words) for path in paths)


def test_download_gives_the_version_s_folder(history, tmp_path):
    folder = lookalike.download(Path(history.store), str(tmp_path / "index"))
    assert folder == tmp_path / "index" / history.first == (tmp_path / "index/current").resolve()
    assert lookalike.open(lookalike.download(history.store, tmp_path / "index", history.second)).index.count == 63
    with pytest.raises(LookalikeError, match="Expected model 0123"):
        lookalike.download(history.store, tmp_path / "index", expect_model="0123")


@pytest.mark.parametrize("kind", ["store", "http", "download", "link"])
def test_a_publish_a_rollout_and_a_rollback_are_followed_and_old_versions_let_go(
    history, tmp_path, serve, monkeypatch, kind
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = lookalike.download(history.store, tmp_path / "index").parent
    source = {"store": history.store, "http": serve(history.store), "download": folder, "link": folder / "current"}
    with lookalike.open(source[kind], refresh=0.02) as index:
        for version in history.second, history.tuned, history.first:
            index.search(history.photo, distinct="label", where={"price": {"lte": 40}})
            before, old = index.manifest.version, weakref.ref(index.current)
            history.make_live(version)
            lookalike.download(history.store, folder)
            wait_until(lambda old=old, before=before: old() is None and not holds(str(tmp_path), before))
            assert index.manifest.version == version and holds(str(tmp_path), version)
            assert index.search(history.photo) == lookalike.open(history.store).search(history.photo)
    assert len(list(tmp_path.glob("cache/lookalike/*/versions/2*"))) == (2 if kind == "http" else 0)


def test_a_new_version_is_warm_and_an_unchanged_model_is_not_loaded_again(history, monkeypatch):
    loads, prove = [], encoder.proven_forward
    monkeypatch.setattr(encoder, "proven_forward", lambda *a, **k: loads.append(a[1].dim) or prove(*a, **k))
    index = lookalike.open(history.store, refresh=NEVER)
    query = {"distinct": "label", "where": {"price": {"lte": 40}}}
    index.search(history.photo, **query)
    assert not index.refresh()
    for version, loaded in (history.second, [64]), (history.tuned, [64, 32]):
        history.make_live(version)
        assert index.refresh() and loads == loaded
        assert index.encoder.folder == history.file(version, "model")
        index.table._file = None  # A read of a column would now fail.
        assert index.search(history.photo, **query)[0].uri == str(history.photo)
        assert loads == loaded
    index.close()


def test_no_query_waits_for_a_new_version_s_ids_or_labels_to_be_hashed(history):
    with lookalike.open(history.store, refresh=NEVER) as index:
        [hit] = index.search(history.photo, k=1)
        index.expect({"id": hit.id, "label": hit.label})
        history.make_live(history.second)
        assert index.refresh()
        index.table.id_rows._scan = index.products.labels._scan = None
        assert index.search(id=hit.id)[0].id == hit.id
        assert hit.label not in {each.label for each in index.search(label=hit.label)}


def test_a_version_that_refuses_a_filter_in_use_takes_over_with_a_warning(history, monkeypatch):
    warnings = []
    monkeypatch.setattr(following.log, "warning", lambda text, *values: warnings.append(text % values))
    with lookalike.open(history.store, refresh=NEVER) as index:
        index.expect({"text": "a", "where": {"price": {"lte": 40}, "colour": "red"}})
        history.make_live(history.second)
        assert index.refresh()
    assert len(warnings) == 1 and history.second in warnings[0] and "no column 'colour'" in warnings[0]


def test_a_search_in_progress_keeps_its_version(history, monkeypatch):
    index = lookalike.open(history.store, refresh=NEVER)
    rows_of = ItemTable.rows_of

    def swap_meanwhile(table, ids):
        history.make_live(history.tuned)
        assert index.refresh()
        return rows_of(table, ids)

    ids = index.items["id"].to_pylist()
    expected = list(index.current.search(id=ids))
    monkeypatch.setattr(ItemTable, "rows_of", swap_meanwhile)
    assert list(index.search(id=ids)) == expected
    assert index.manifest.version == history.tuned
    index.close()


def test_the_first_photo_finds_a_model_though_its_version_has_just_been_removed(history):
    with lookalike.open(history.store, refresh=NEVER) as index:
        history.make_live(history.second)
        shutil.rmtree(index.folder)
        assert index.search(history.photo)[0].uri == str(history.photo)


@pytest.mark.parametrize("name", ["index.faiss", "items.parquet", "model/model.safetensors", "manifest.json"])
def test_a_version_that_will_not_load_is_passed_over_until_it_is_mended(history, name):
    path = history.file(history.tuned, name)
    sound = path.read_bytes()
    damage(path, "flip")
    with lookalike.open(history.store, refresh=0.01) as index:
        expected = index.search(history.photo)
        history.make_live(history.tuned)
        with pytest.raises(DamagedError):
            index.refresh()
        wait_until(lambda: index.problem)
        assert "damaged" in index.problem and index.search(history.photo) == expected
        path.with_name("mended").write_bytes(sound)
        path.with_name("mended").replace(path)
        wait_until(lambda: index.manifest.version == history.tuned and not index.problem)


def test_closing_or_dropping_it_ends_its_thread(history):
    before = set(threading.enumerate())
    closed, dropped = (lookalike.open(history.store, refresh=0.01) for _ in range(2))
    threads = [each for each in set(threading.enumerate()) - before if each.name == "lookalike-refresh"]
    closed.close()
    del dropped
    gc.collect()
    wait_until(lambda: not any(thread.is_alive() for thread in threads))
    assert len(threads) == 2 and not holds(history.store)
    with pytest.raises(UsageError, match="closed"):
        closed.search(id="x")


@pytest.mark.parametrize("options", [{"refresh": 0}, {"refresh": float("nan")}, {"refresh": 5, "version": "x"}])
def test_a_refresh_that_means_nothing_is_refused(built, options):
    with pytest.raises(UsageError, match="refresh"):
        lookalike.open(built.store, **options)


def test_a_forked_worker_follows_too_and_vectors_never_load_torch(history):
    code = f"""
import os, signal, sys, time, lookalike
from lookalike.store import switching, store

index = lookalike.open({history.store!r}, refresh=0.001)
index.search(vector=[1] * 64)
if not (child := os.fork()):
    signal.alarm(120)
    switching.rollback(store.Store({history.store!r}, writable=True), {history.second!r})
while index.manifest.version != {history.second!r}:
    time.sleep(0.01)
print(len(index.search(vector=[1] * 64, k=100)), "torch" in sys.modules, flush=True)
sys.exit(child and os.wait()[1])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stdout.count("63"), done.stdout.count("False")) == (0, 2, 2), done.stderr
