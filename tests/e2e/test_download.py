import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import lookalike
from lookalike.errors import LookalikeError
from lookalike.io import storage
from lookalike.settings.gate import GateSettings
from lookalike.store import switching
from lookalike.store.store import Store
from tests.support.runs import command
from tests.support.servers import QuietHandler


@pytest.fixture
def published(shop):
    shop.first_night()
    return shop


def download(shop, dest, *options, status=0):
    outcome = command("download", shop.store, dest, "--json", *options, status=status)
    return outcome.err if status else outcome.json


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def test_a_moved_read_only_download_works_by_itself_and_with_plain_libraries(published, tmp_path):
    shop, name = published, published.rows()[7]["uri"]
    download(shop, tmp_path / "copy")
    moved = (tmp_path / "copy").rename(tmp_path / "elsewhere")
    shutil.rmtree(shop.store)
    for path in moved.rglob("*"):
        path.chmod(0o555 if path.is_dir() else 0o444)

    hits = command("search", moved, "--image", shop.folder / name, "--json").json

    assert (hits[0]["id"], hits[0]["score"]) == (name, pytest.approx(1, abs=2e-3))
    index, items = faiss.read_index(str(moved / "current/index.faiss")), pq.read_table(moved / "current/items.parquet")
    scores, rows = index.search(index.reconstruct(items["id"].to_pylist().index(name))[None], 3)
    assert items["id"].take(rows[0]).to_pylist()[0] == name
    assert scores[0] == pytest.approx([hit["score"] for hit in hits[:3]], abs=5e-3)


def test_only_changed_files_are_fetched_and_the_version_before_is_kept(published, tmp_path):
    shop, dest = published, tmp_path / "copy"
    (dest / "mine").mkdir(parents=True)
    runs = [download(shop, dest)]
    for seed in (1, 2):
        shop.add(1, seed)
        shop.reindex()
        runs.append(download(shop, dest))

    model_bytes = sum(path.stat().st_size for path in (dest / "current/model").iterdir())
    whole_bytes = sum(path.stat().st_size for path in (dest / "current").rglob("*") if path.is_file())
    assert runs[2]["fetched_bytes"] < whole_bytes - model_bytes
    assert download(shop, dest)["fetched_bytes"] == 0
    assert visible(dest) == sorted([runs[1]["version"], runs[2]["version"], "current", "mine"])
    assert (dest / "current").resolve() == Path(runs[2]["path"])


def test_one_flipped_byte_is_a_checksum_error_and_current_stays(published, tmp_path):
    shop, dest = published, tmp_path / "copy"
    first = download(shop, dest)
    shop.add(1)
    index = Path(shop.reindex()["report"]).with_name("index.faiss")
    index.write_bytes(index.read_bytes()[:-1] + bytes([index.read_bytes()[-1] ^ 1]))

    assert "checksum" in download(shop, dest, status=1)
    assert visible(dest) == [first["version"], "current"]


def test_a_damaged_download_is_repaired(published, tmp_path):
    index = Path(download(published, tmp_path / "copy")["path"], "index.faiss")
    whole = index.read_bytes()
    index.write_bytes(whole[:100])
    assert "damaged" in command("search", tmp_path / "copy", "--id", "x", status=1).err
    assert download(published, tmp_path / "copy")["fetched_bytes"] == len(whole)
    assert index.read_bytes() == whole


def test_an_interrupted_download_resumes_and_a_publish_meanwhile_does_not_mix_in(published, tmp_path, monkeypatch):
    shop, stream, live, offsets = published, storage.stream, published.live(), []
    shop.add(1)
    staged = shop.reindex("--stage")["version"]

    def cut_off(location, offset=0):
        if location.endswith("model.safetensors"):
            yield b"".join(stream(location, offset))[:1000]
            raise ConnectionError("The line went down")
        yield from stream(location, offset)

    def overtaken(location, offset=0):
        if offset:
            offsets.append(offset)
            switching.promote(Store(shop.store), staged, GateSettings())
        return stream(location, offset)

    monkeypatch.setattr(storage, "stream", cut_off)
    download(shop, tmp_path / "copy", status=1)
    assert visible(tmp_path / "copy") == []
    monkeypatch.setattr(storage, "stream", overtaken)
    resumed = download(shop, tmp_path / "copy")

    assert offsets == [1000]
    assert (resumed["version"], len(lookalike.open(tmp_path / "copy").items), shop.live()) == (live, 60, staged)


def test_a_store_served_over_http_is_read_despite_a_stale_hint(published, serve, tmp_path):
    shop = published
    shop.add(1)
    run = shop.reindex()
    Path(shop.store, "releases", "latest").write_text("1")
    shop.store = serve(shop.store)

    assert "Expected model" in download(shop, tmp_path / "copy", "--expect-model", "0" * 16, status=1)
    assert download(shop, tmp_path / "copy", "--expect-model", run["model"])["version"] == run["version"] == shop.live()
    assert len(shop.items()) == 61
    assert "read-only" in shop.reindex(status=2)


def test_a_reader_who_may_not_list_can_download_and_a_writer_stays_strict(published, serve, tmp_path):
    class Forbidding(QuietHandler):
        def send_error(self, code, *rest):
            super().send_error(403, *rest)

    live, url = published.live(), serve(published.store, Forbidding)
    for hint in "spares/release.json", "releases/latest":
        assert command("download", url, tmp_path / "copy", "--json").json["version"] == live
        Path(published.store, hint).unlink()
    assert command("versions", url, "--json").json[0]["version"] == live
    with pytest.raises(PermissionError):
        Store(url, writable=True).releases.latest()


@pytest.mark.parametrize("name", ["../escaped", "model/../../escaped", "{tmp}/escaped", "..\\escaped", "version"])
def test_a_manifest_cannot_make_download_write_outside_dest(published, tmp_path, name):
    path = lookalike.open(published.store).folder / "manifest.json"
    manifest = json.loads(path.read_text())
    if name == "version":
        manifest["version"] = "../escaped"
    else:
        manifest["files"][name.format(tmp=tmp_path)] = manifest["files"]["items.parquet"]
    path.write_text(json.dumps(manifest))
    assert "not a plain name" in download(published, tmp_path / "copy", status=1)
    assert not list(tmp_path.rglob("escaped"))


def test_queries_of_every_kind_match_numpy_singly_and_in_batches(published):
    shop, searcher = published, lookalike.open(published.store)
    items = shop.items()
    ids, vectors = list(items), np.stack(list(items.values()))
    expected = np.sort(vectors[:3] @ vectors.T)[:, ::-1][:, :5]
    paths = [shop.folder / name for name in ids[:3]]
    images = [paths[0], paths[1].read_bytes(), Image.open(paths[2])]

    for query in ({"id": ids[:3]}, {"vector": 2 * vectors[:3]}, {"image": images}):
        batch = searcher.search(**query, k=5)
        assert [[hit.score for hit in hits] for hits in batch] == pytest.approx(expected, abs=5e-3)
        single = searcher.search(**{kind: values[1] for kind, values in query.items()}, k=5)
        assert single[0].id == batch[1][0].id == ids[1]
    assert len(searcher.search(id=ids[0], k=1000)) == 60
    for wrong, message in (
        ({"id": "nope"}, "nope"),
        ({"vector": [1, 2]}, "64 numbers"),
        ({"text": "a"}, "DINOv2|dinov2"),
    ):
        with pytest.raises(LookalikeError, match=message):
            searcher.search(**wrong)


def test_distinct_returns_each_product_once_with_its_best_image(published):
    name = published.rows()[0]["uri"]
    best = {}
    for hit in lookalike.open(published.store).search(id=name, k=60):
        best.setdefault(hit.label, hit.id)
    hits = command("search", published.store, "--id", name, "--distinct", "label", "--json").json
    assert [hit["id"] for hit in hits] == list(best.values())


def test_users_text_stays_text_on_the_terminal_and_the_page(shop, tmp_path):
    shop.write([row | {"label": "[red]<b>x\x1b[2J"} for row in shop.rows()])
    shop.reindex()
    out = command("search", shop.store, "--id", shop.rows()[0]["uri"], "--html", tmp_path / "page.html").out
    assert "[red]<b>x\\x1b[2J" in out
    assert "&lt;b&gt;x" in (tmp_path / "page.html").read_text()


def test_reading_loads_neither_prefect_nor_torch(published, tmp_path):
    script = "import sys, atexit; atexit.register(lambda: print({'torch', 'prefect'} & set(sys.modules)))\n"
    script += "from lookalike.cli import main; main()"
    for arguments in (
        ["--help"],
        ["versions", published.store],
        ["download", published.store, tmp_path / "copy"],
        ["search", published.store, "--id", published.rows()[0]["uri"]],
    ):
        done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
        assert done.stdout.splitlines()[-1] == "set()"
