import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lookalike
from lookalike.model.encoder import Encoder
from tests.support.indexes import clustered
from tests.support.models import make_tiny_model
from tests.support.runs import assert_same_items, command, picture, write_vectors


def embedded_alone(shop):
    rows = shop.rows()
    vectors = Encoder(shop.model).images([(shop.folder / row["uri"]).read_bytes() for row in rows])
    return {row["uri"]: vector for row, vector in zip(rows, vectors, strict=True)}


def test_every_item_has_its_own_vector_and_recall_matches_numpy(shop, root):
    shop.store = f"{root}/store"
    run = shop.reindex("--queries", shop.queries, "--shard-images", 7)

    assert (run["status"], run["indexed"], run["embedded"], run["reused"]) == ("published", 60, 60, 0)
    expected = embedded_alone(shop)
    found = shop.items()
    assert_same_items(found, expected)
    labels = np.array([row["label"] for row in shop.rows()])
    queries = sorted((shop.folder / "queries").rglob("*.jpg"))
    scores = (
        Encoder(shop.model).images([path.read_bytes() for path in queries])
        @ np.stack([found[name] for name in expected]).T
    )
    right = labels[np.argsort(-scores)] == np.array([path.parent.name for path in queries])[:, None]
    for k in (1, 5, 10):
        assert run["metrics"]["label"][f"recall@{k}"] == pytest.approx(right[:, :k].any(axis=1).mean(), abs=1e-3)


def test_an_unchanged_night_loads_no_model(shop):
    first = shop.first_night(with_queries=True)
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr))\n"
    script += "from lookalike.cli import main; main()"
    arguments = ["reindex", shop.catalogue, "--store", shop.store, "--json"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)

    again = json.loads(done.stdout)
    assert (again["status"], again["version"], again["embedded"]) == ("unchanged", first["version"], 0)
    assert again["metrics"] == first["metrics"]
    assert done.stderr.splitlines()[-1] == "False"


def test_a_night_embeds_only_what_was_added_or_replaced(shop):
    shop.first_night()
    rows = shop.rows()
    removed, replaced = [row["uri"] for row in rows[::12]], [row["uri"] for row in rows[1::12]]
    shop.write([row for row in rows if row["uri"] not in removed])
    for number, name in enumerate(replaced):
        (shop.folder / name).write_bytes(picture(9, number))
    shop.add(10)

    plan = shop.reindex("--dry-run")
    run = shop.reindex("--accept", "label-recall")

    assert (plan["images"], plan["added"], plan["removed"]) == (15, 10, 5)
    assert (run["embedded"], run["reused"], run["removed"], run["indexed"]) == (15, 50, 5, 65)
    assert_same_items(shop.items(), embedded_alone(shop))
    for name in removed:
        assert name not in [hit.id for hit in lookalike.open(shop.store).search(shop.folder / name, k=65)]


def test_a_dry_run_writes_nothing(shop):
    plan = shop.reindex("--dry-run")
    assert plan["bytes"] == sum((shop.folder / row["uri"]).stat().st_size for row in shop.rows())
    assert not Path(shop.store).exists()


def test_a_moved_or_touched_file_is_read_but_not_embedded(shop):
    shop.first_night()
    rows = shop.rows()
    os.utime(shop.folder / rows[1]["uri"], (1, 1))
    touched = shop.reindex()
    (shop.folder / rows[0]["uri"]).rename(shop.folder / "moved.jpg")
    shop.write([rows[0] | {"uri": "moved.jpg"}, *rows[1:]])
    moved = shop.reindex()

    assert (touched["status"], touched["embedded"]) == ("unchanged", 0)
    assert (moved["status"], moved["embedded"]) == ("published", 0)
    assert_same_items(shop.items(), embedded_alone(shop))
    assert shop.reindex("--dry-run")["images"] == 0


def test_an_edit_to_a_label_or_kept_column_publishes_and_embeds_nothing(shop):
    rows = [row | {"price": "1", 'a "note"': "x", "cost": "secret"} for row in shop.rows()]
    shop.write(rows)
    keep = ("--keep-columns", 'price,a "note"')
    shop.reindex(*keep)
    for change, status in (({"cost": "2"}, "unchanged"), ({"price": "2"}, "published"), ({"label": "b"}, "published")):
        rows[0] |= change
        shop.write(rows)
        run = shop.reindex(*keep)
        assert (run["status"], run["embedded"]) == (status, 0)

    hit = command("search", shop.store, "--id", rows[0]["uri"], "--json").json[0]
    assert (hit["label"], hit["price"], hit['a "note"'], "cost" in hit) == ("b", "2", "x", False)


def test_bad_images_are_rejected_with_reasons_and_the_rest_keep_their_ids(shop):
    rows = shop.rows()[:24]
    cut, html = shop.folder / rows[3]["uri"], shop.folder / rows[10]["uri"]
    cut.write_bytes(cut.read_bytes()[:-400])
    html.write_text("<html>Not found</html>")
    (shop.folder / rows[17]["uri"]).unlink()
    shop.write(rows)

    run = shop.reindex("--shard-images", 2)

    assert (run["indexed"], run["rejected"]) == (21, 3)
    assert shop.rejected().keys() == {rows[number]["uri"] for number in (3, 10, 17)}
    assert all(shop.rejected().values())
    good = list(shop.items())
    found = lookalike.open(shop.store).search([shop.folder / name for name in good], k=1)
    assert [hits[0].id for hits in found] == good
    assert shop.reindex("--dry-run")["images"] == 0
    assert shop.reindex("--dry-run", "--retry-rejected")["images"] == 2
    assert shop.reindex("--dry-run", "--max-image-pixels", 10**9)["images"] == 2


def test_rows_that_share_an_image_embed_it_once(shop):
    rows = shop.rows()[:12]
    shop.write([{"id": f"{copy}{number:02d}", **row} for copy in "01" for number, row in enumerate(rows)])
    run = shop.reindex()
    assert (run["indexed"], run["embedded"]) == (24, 12)
    assert {hit.id for hit in lookalike.open(shop.store).search(id="007", k=2)} == {"007", "107"}


def test_a_store_inside_the_catalogue_is_not_part_of_it(shop):
    folder = shop.folder / "images"
    (folder / "notes.pdf").write_bytes(b"%PDF")
    arguments = ("reindex", folder, "--store", folder / "store", "--labels", "folder", "--model", shop.model, "--json")
    first, second = command(*arguments).json, command(*arguments).json
    assert (first["indexed"], first["skipped"], second["status"]) == (60, 1, "unchanged")
    assert first["queries"]["kind"] == "catalogue-sample"


@pytest.mark.parametrize("files", [[], ["a.jpg", "b.jpg"]])
def test_an_empty_catalogue_is_one_clear_line_and_publishes_nothing(shop, tmp_path, files):
    (tmp_path / "empty").mkdir()
    for name in files:
        (tmp_path / "empty" / name).touch()
    outcome = command("reindex", tmp_path / "empty", "--store", shop.store, "--model", shop.model, status=1)
    assert ("nothing to index" if files else "found none") in outcome.err.splitlines()[-1]
    assert outcome.out == ""
    assert not Path(shop.store, "releases").exists()


@pytest.mark.parametrize("count", [1, 2, 11])
def test_a_tiny_catalogue_falls_back_to_flat_and_says_so(shop, count):
    shop.write(shop.rows()[:count])
    run = shop.reindex("--index", "ivfpq")
    assert (run["status"], run["index"]) == ("published", "flat")
    assert "ivfpq" in run["index_why"]
    assert shop.reindex("--index", "ivfpq")["status"] == "unchanged"


def test_a_sample_is_reused_by_the_full_run_and_never_replaces_it(shop):
    sample, full, later = shop.reindex("--sample", 20), shop.reindex(), shop.reindex("--sample", 20)

    assert (sample["status"], sample["indexed"]) == ("published", 20)
    assert (full["status"], full["embedded"], full["reused"]) == ("published", 40, 20)
    assert (later["status"], later["embedded"]) == ("staged", 0)
    assert "--accept coverage" in command("promote", shop.store, later["version"], status=3).err
    assert shop.live() == full["version"]


def test_new_weights_at_the_same_path_are_never_mixed_with_old_vectors(shop, tmp_path):
    shop.model = shutil.copytree(shop.model, tmp_path / "model")
    first = shop.reindex()
    make_tiny_model(shop.model, seed=1)
    shop.add(3)

    assert "rollout" in shop.reindex("--model", shop.model, status=2)
    assert "rollout" in shop.reindex("--fit", "pad", status=2)
    assert shop.reindex()["model"] == first["model"]
    shop.model = make_tiny_model(tmp_path / "original")
    assert_same_items(shop.items(), embedded_alone(shop))


def test_a_folder_that_is_not_a_store_is_not_taken_over(shop):
    Path(shop.store, "runs", "mine").mkdir(parents=True)
    assert "is not a store" in shop.reindex(status=2)


@pytest.mark.parametrize("kind", ["flat", "ivf", "ivfpq", "hnsw"])
def test_supplied_vectors_are_published_and_updated_without_a_model(prefect, tmp_path, kind):
    vectors, ids = 3 * clustered(6000).astype(np.float32), [f"v{row}" for row in range(6000)]
    vectors[5], vectors[6, 0] = 0, np.nan
    table, store = tmp_path / "vectors.parquet", tmp_path / "store"
    arguments = ("reindex", table, "--store", store, "--index", kind, "--json")
    write_vectors(table, vectors, ids)
    cold = command(*arguments).json
    assert command(*arguments[:-3], "--json").json["status"] == "unchanged"
    vectors[100:160] = clustered(60, seed=1)
    write_vectors(table, vectors[:-20], ids[:-20])
    night = command(*arguments).json

    assert (cold["index"], cold["model"], cold["indexed"], cold["rejected"]) == (kind, None, 5998, 2)
    assert (night["embedded"], night["removed"], night["indexed"]) == (60, 20, 5978)
    searcher = lookalike.open(store)
    if kind.startswith("ivf"):
        assert searcher.manifest.index.encoded == 60
    found = [hits[0] for hits in searcher.search(vector=vectors[50:250], k=1)]
    assert np.mean([hit.id == name for hit, name in zip(found, ids[50:250], strict=True)]) > 0.97
    assert np.median([hit.score for hit in found]) == pytest.approx(1, abs=0.01)
    assert "no model" in command("search", store, "--text", "a mug", status=2).err


def test_an_index_larger_than_the_memory_budget_is_published_in_parts(prefect, tmp_path):
    vectors = clustered(30_000, 128)
    write_vectors(tmp_path / "vectors.parquet", vectors, map(str, range(len(vectors))))
    command("reindex", tmp_path / "vectors.parquet", "--store", tmp_path / "s", "--index", "ivf", "--memory", "2MB")
    command("download", tmp_path / "s", tmp_path / "copy")

    searcher = lookalike.open(tmp_path / "copy")
    assert len(searcher.manifest.index.files) > 1
    assert [hits[0].id for hits in searcher.search(vector=vectors[::3000], k=1)] == list(
        map(str, range(0, 30_000, 3000))
    )
