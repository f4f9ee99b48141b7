"""Each check refuses a candidate that really is bad, and the live version stays."""

import json
import os
import random
import shutil
from pathlib import Path

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

from lookalike.gate import candidate as candidates
from lookalike.index import build
from lookalike.io.fetch import FetchOptions
from lookalike.report.thumbnails import make_thumbnails
from tests.support.indexes import clustered
from tests.support.models import make_tiny_model
from tests.support.runs import command, picture, refusing, write_vectors


def refused(shop, rule, *options):
    live = shop.live() if Path(shop.store).exists() else None
    run = shop.reindex(*options, status=3)
    assert run["status"] == "refused"
    assert any(found.startswith(rule) for found in refusing(run)), refusing(run)
    assert shop.live() == live
    assert Path(run["report"]).is_file()
    return run


def overwrite(shop, rows, content):
    for row in rows:
        (shop.folder / row["uri"]).write_bytes(content)


def test_mostly_unreadable_images_are_refused(shop):
    shop.write(shop.rows()[:15])
    overwrite(shop, shop.rows()[:8], b"not an image")
    refused(shop, "coverage: Items rejected")


def test_a_first_run_may_reject_more_than_a_later_one(shop):
    overwrite(shop, shop.rows()[0:55:5], b"not an image")
    assert shop.reindex()["rejected"] == 11
    broken = shop.add(11)
    overwrite(shop, [{"uri": name} for name in broken], b"nor is this")
    refused(shop, "coverage: Items newly rejected")


def test_a_listing_that_shrinks_is_refused_until_it_is_accepted(shop):
    shop.first_night()
    shop.write(shop.rows()[:10])
    run = refused(shop, "coverage: Live items that vanished")
    assert "--accept coverage" in command("promote", shop.store, run["version"], status=3).err

    command("promote", shop.store, run["version"], "--accept", "coverage")

    assert shop.live() == run["version"]
    assert json.loads(Path(run["report"]).with_name("manifest.json").read_text())["gate"]["accepted"] == ["coverage"]


def test_a_category_that_vanishes_is_refused_even_where_the_total_is_fine(shop):
    extra = shop.add(20)
    shop.reindex()
    shop.write([row for row in shop.rows() if row["uri"] not in extra[:11]])
    run = refused(shop, "coverage: Items gone from one category", "--max-vanished", 0.5)
    assert len(refusing(run)) == 1
    assert shop.reindex("--max-vanished", 0.5, "--accept", "coverage")["accepted"] == ["coverage"]


@pytest.mark.parametrize("how", ["bytes", "link"])
def test_images_that_turn_into_one_placeholder_are_refused(shop, how):
    rows = [{"id": str(number), **row} for number, row in enumerate(shop.rows())]
    shop.write(rows)
    shop.first_night()
    if how == "bytes":
        overwrite(shop, rows[::5], picture(7))
    else:
        (shop.folder / "none.png").write_bytes(picture(7))
        shop.write([row | {"uri": "none.png"} if number % 5 == 0 else row for number, row in enumerate(rows)])
    refused(shop, "coverage: Photos that became one placeholder")


def test_many_products_on_one_image_are_refused_until_that_is_the_standard(shop):
    rows = [{"id": str(number), **row} for number, row in enumerate(shop.rows())]
    shop.write([row | {"uri": rows[0]["uri"]} if number % 2 else row for number, row in enumerate(rows)])
    run = refused(shop, "coverage: Items of different products that share one photo")
    command("promote", shop.store, run["version"], "--accept", "coverage.placeholder")

    shop.write([*shop.rows(), *(rows[2] | {"id": f"size-{number}"} for number in range(40))])
    assert shop.reindex()["status"] == "published"


def test_accepting_a_delisting_does_not_waive_an_outage(shop):
    shop.first_night()
    shop.write(shop.rows()[::2])
    delisted = shop.reindex("--stage", "--accept", "coverage.vanished")
    for row in shop.rows()[:22:2]:
        (shop.folder / row["uri"]).unlink()

    run = refused(shop, "coverage: Items newly rejected", "--accept", "coverage.vanished")

    assert delisted["accepted"] == run["accepted"] == ["coverage.vanished"]
    assert "with --accept coverage.newly-rejected." in command("promote", shop.store, run["version"], status=3).err
    assert "coverage.vanished" in shop.reindex("--accept", "vanish", status=2)


def test_a_download_holds_no_held_out_photo_and_the_operator_sees_them(shop, tmp_path):
    run = shop.first_night(with_queries=True)
    command("download", shop.store, tmp_path / "copy")
    photos = [str(path) for path in (shop.folder / "queries").rglob("*.jpg")]
    traces = [*make_thumbnails(photos, FetchOptions()).values(), *(os.path.relpath(at, shop.folder) for at in photos)]
    downloaded = b"".join(path.read_bytes() for path in (tmp_path / "copy").rglob("*") if path.is_file())

    assert sum(trace in Path(run["report"]).read_text() for trace in traces[: len(photos)]) >= 4
    assert [trace for trace in traces if trace.encode() in downloaded] == []
    assert shop.reindex()["report"] == run["report"]


def test_a_model_with_near_constant_output_is_refused_and_cannot_be_accepted(shop, tmp_path):
    shop.model = make_tiny_model(tmp_path / "collapsed")
    weights = load_file(shop.model / "model.safetensors")
    weights["layernorm.bias"] += 100
    save_file(weights, shop.model / "model.safetensors")

    run = refused(shop, "integrity: Mean cosine")

    assert "can't be accepted" in shop.reindex("--accept", "integrity", status=2)
    command("promote", shop.store, run["version"], "--accept", "coverage", status=3)


def lose_a_row(folder):
    pq.write_table(pq.read_table(folder / "items.parquet")[1:], folder / "items.parquet")


def rewrite_vectors(change):
    def damage(folder):
        index = faiss.read_index(str(folder / "index.faiss"))
        vectors = change(index.reconstruct_n(0, index.ntotal))
        index.reset()
        index.add(vectors)
        faiss.write_index(index, str(folder / "index.faiss"))

    return damage


def shuffle_items(folder):
    items = pq.read_table(folder / "items.parquet")
    pq.write_table(items.take(np.roll(np.arange(len(items)), 25)), folder / "items.parquet")


def swap_the_model(folder):
    (folder / "model" / "model.safetensors").unlink()
    (make_tiny_model(folder.parent / "other", seed=5) / "model.safetensors").rename(folder / "model/model.safetensors")


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lose_a_row, "Counts and ids"),
        (rewrite_vectors(lambda vectors: vectors[::-1].copy()), "Sampled vectors"),
        (rewrite_vectors(lambda vectors: np.where(np.arange(60)[:, None] == 7, np.float32("nan"), vectors)), "Sampled"),
        (shuffle_items, "Images embedded afresh"),
        (swap_the_model, "The model's files"),
    ],
)
def test_finished_files_that_are_wrong_are_refused(shop, monkeypatch, damage, rule):
    finish = candidates.finish_candidate

    def finish_then_damage(*arguments):
        candidate = finish(*arguments)
        damage(candidate.folder)
        return candidate

    monkeypatch.setattr(candidates, "finish_candidate", finish_then_damage)
    refused(shop, f"integrity: {rule}")


def test_an_index_saved_with_poor_search_settings_is_refused(prefect, tmp_path, monkeypatch):
    tune = build.tune

    def tune_then_spoil(built, dest, state):
        info, index = tune(built, dest, state), faiss.read_index(str(dest / "index.faiss"))
        faiss.extract_index_ivf(index).nprobe = 1
        faiss.write_index(index, str(dest / "index.faiss"))
        return info

    monkeypatch.setattr(build, "tune", tune_then_spoil)
    write_vectors(tmp_path / "v.parquet", clustered(20_000), map(str, range(20_000)))
    run = command("reindex", tmp_path / "v.parquet", "--store", tmp_path / "s", "--index", "ivf", "--json", status=3)
    assert refusing(run.json) == ["index-recall: Recall@10 against exact search"]


def shuffle_labels(shop):
    rows = shop.rows()
    labels = random.Random(0).sample([row["label"] for row in rows], len(rows))
    shop.write([row | {"label": label} for row, label in zip(rows, labels, strict=True)])


def test_label_recall_under_the_floor_is_refused(shop):
    shuffle_labels(shop)
    refused(shop, "label-recall: Label recall@1", "--min-label-recall", 0.5, "--label-recall-k", 1)


def test_labels_that_slip_against_their_images_are_refused(shop):
    shop.first_night()
    shuffle_labels(shop)
    refused(shop, "label-recall: Label recall@1 against the live version")


def test_label_recall_that_can_no_longer_run_is_refused(shop):
    shop.first_night()
    shop.write([{"uri": row["uri"]} for row in shop.rows()])
    refused(shop, "label-recall: Label recall")


def test_the_store_remembers_its_queries_and_misses_them(shop):
    next((shop.folder / "queries").rglob("*.jpg")).unlink()
    assert "1 of 12 held-out queries could not be read" in shop.reindex("--queries", shop.queries)["not_run"][0]
    shop.add(1)
    assert shop.reindex()["queries"]["kind"] == "held-out"
    shop.queries.unlink()
    shop.add(1, seed=2)
    refused(shop, "label-recall: The live version's queries")
    without = shop.reindex("--accept", "label-recall")
    assert without["queries"]["kind"] == "catalogue-sample" and "label" not in without["live_metrics"]
    shuffle_labels(shop)
    refused(shop, "label-recall: Label recall@1")


def test_recall_is_not_set_beside_the_live_versions_on_other_queries(shop):
    assert "label" in shop.reindex()["metrics"]
    run = shop.reindex("--queries", shop.queries)
    assert list(run["live_metrics"]) == ["index"] and "The queries have changed" in run["not_run"][0]


def test_a_trial_with_other_queries_does_not_change_the_nightly(shop, tmp_path):
    shop.first_night(with_queries=True)
    (tmp_path / "unlabelled").mkdir()
    (tmp_path / "unlabelled" / "a.png").write_bytes(picture(1))
    refused(shop, "label-recall", "--queries", tmp_path / "unlabelled")
    assert shop.reindex()["status"] == "unchanged"


def test_a_folder_and_a_table_can_each_be_the_others_queries(shop, tmp_path):
    of_table = shop.reindex("--queries", shop.folder / "queries")
    arguments = ("--store", tmp_path / "other", "--labels", "folder", "--queries", shop.queries, "--model", shop.model)
    for path in list((shop.folder / "queries").iterdir()):
        shop.queries.write_text(shop.queries.read_text().replace(f"queries/{path.name}/", f"queries/x{path.name}/"))
        path.rename(path.with_name(f"x{path.name}"))
    of_folder = command("reindex", shop.folder / "images", *arguments, "--json").json
    assert of_table["queries"]["used"] == of_folder["queries"]["used"] == 12
    assert of_table["metrics"]["label"] == of_folder["metrics"]["label"]


@pytest.mark.parametrize("fault", ["shuffled", "dropped"])
def test_a_rollout_cannot_carry_bad_labels_past_the_gate(shop, tmp_path, fault):
    shop.first_night()
    shuffle_labels(shop) if fault == "shuffled" else shop.write([{"uri": row["uri"]} for row in shop.rows()])
    run = shop.run("rollout", "--model", make_tiny_model(tmp_path / "other", seed=1), "--accept", "rollout", status=3)
    assert any(rule.startswith("label-recall") for rule in refusing(run))


def test_a_listing_that_drops_to_nothing_is_refused(shop, tmp_path):
    live = shop.first_night()["version"]
    (tmp_path / "empty").mkdir()
    empty = command("reindex", tmp_path / "empty", "--store", shop.store, "--json", status=3)
    shutil.rmtree(shop.folder / "images")
    assert refusing(empty.json) == refusing(shop.reindex(status=3)) == ["coverage: Live items that vanished"]
    assert shop.live() == live
