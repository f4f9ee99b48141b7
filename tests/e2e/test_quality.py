import csv
import json
import shutil
import time
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lookalike.demo import draw_catalogue
from lookalike.embedding.images import content_hash
from tests.support.models import make_tiny_model
from tests.support.runs import Shop, command

HEAD = ("--train", "head")
BLOCKS = ("--steps", 3, "--batch-size", 12)


def trained_on(shop, model):
    return set(pq.read_table(Path(shop.store, "models", model, "trained_on.parquet"))["hash"].to_pylist())


def ask_prefect(url, path, body):
    request = urllib.request.Request(f"{url}/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def test_a_head_rolls_out_on_reserved_queries_without_embedding_again(tmp_path, tiny_model, prefect):
    draw_catalogue(tmp_path / "shop", labels=40, per_label=12, size=64)
    shop = Shop(tmp_path / "shop", str(tmp_path / "store"), tiny_model)
    first = shop.reindex()
    tuned = shop.run("finetune", *HEAD, "--rollout")
    counts = tuned["training"]["counts"]
    assert (tuned["status"], tuned["embedded"]) == ("published", 0)
    assert shop.live() == tuned["version"] != first["version"]
    assert tuned["queries"]["used"] == counts["reserved"] == 160
    assert tuned["queries"]["trained_on"] == counts["training"] + counts["validation"] == 320
    assert tuned["metrics"]["label"]["recall@1"] > tuned["live_metrics"]["label"]["recall@1"]
    measured = command("evaluate", shop.store, "--json").json
    assert (measured["model"], measured["queries"]) == (tuned["model"], tuned["queries"])


def test_finetune_prints_a_reference_and_announces_it(shop, prefect):
    outcome = command("finetune", shop.catalogue, "--store", shop.store, "--model", shop.model, *BLOCKS)
    [reference] = outcome.out.split()
    assert "too few images to learn a proxy" in outcome.err
    assert "images can be reserved for the gate" in outcome.err
    assert shop.run("rollout", "--model", reference)["model"] == reference

    artifacts = ask_prefect(prefect, "artifacts/filter", {"artifacts": {"key": {"any_": ["lookalike-finetune"]}}})
    assert any(reference in artifact["data"] for artifact in artifacts)
    wanted = {"event": {"name": ["lookalike.model.ready"]}, "resource": {"id": [f"lookalike.store.{shop.store}"]}}
    deadline = time.monotonic() + 60
    while not (events := ask_prefect(prefect, "events/filter", {"filter": wanted})["events"]):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert [event["payload"] for event in events] == [{"model": reference}]


@pytest.mark.parametrize("how", [HEAD, BLOCKS], ids=["head", "blocks"])
def test_a_renamed_copy_of_a_remembered_query_is_not_trained_on(shop, how):
    query = next((shop.folder / "queries").rglob("*.*"))
    shutil.copyfile(query, shop.folder / shop.rows()[0]["uri"])
    shop.reindex("--queries", shop.queries)
    seen = trained_on(shop, shop.run("finetune", *how)["model"])
    assert len(seen) == 59
    assert content_hash(query.read_bytes()) not in seen


def test_a_large_catalogue_costs_only_its_sample(shop):
    model = shop.run("finetune", *HEAD, "--queries", shop.queries, "--max-images", 32)["model"]
    assert len(trained_on(shop, model)) == 32
    assert shop.reindex()["reused"] == 32


def test_a_refused_rollout_still_names_the_tuned_model(shop):
    live = shop.reindex("--queries", shop.queries)["version"]
    refused = shop.run("finetune", *HEAD, "--dim", 2, "--rollout", status=3)
    assert (refused["status"], shop.live()) == ("refused", live)
    assert trained_on(shop, refused["model"])


def test_what_cannot_be_trained_is_refused_with_the_reason(shop):
    assert "at most the 64" in shop.run("finetune", "--dim", 65, status=2)
    rows = shop.rows()
    shop.write([{"uri": row["uri"], "label": row["uri"]} for row in rows])
    assert "at least two images" in shop.run("finetune", status=2)
    shop.write([{"uri": row["uri"]} for row in rows])
    assert "needs labels" in shop.run("finetune", status=2)


def test_evaluate_and_compare_agree_with_the_gate(shop, tmp_path):
    gated = shop.reindex("--queries", shop.queries)["metrics"]
    command("download", shop.store, tmp_path / "copy")
    other = make_tiny_model(tmp_path / "other", seed=1)
    models = ("--model", shop.model, "--model", other)
    compared = command("compare", shop.catalogue, "--queries", shop.queries, *models, "--json").json["models"]
    evaluated = [command("evaluate", source, "--json").json for source in (shop.store, tmp_path / "copy")]
    for measured in (*evaluated, compared[0]):
        for level in ("label", "category"):
            assert {name: measured[level][name] for name in gated[level]} == gated[level]
    assert evaluated[0]["index"] == gated["index"]
    assert compared[1]["label"]["map@r"] != compared[0]["label"]["map@r"]
    assert f"{evaluated[0]['label']['map@r']:.3f} (" in command("evaluate", shop.store).out


def test_compare_without_labels_asks_with_altered_copies(shop):
    found = command("compare", shop.folder / "images", "--model", shop.model, "--sample", 30, "--json").json
    assert (found["gallery"], found["queries"]["kind"], found["queries"]["used"]) == (30, "altered-copies", 30)
    assert found["models"][0]["source"]["recall@5"] > 2 * 5 / 30


def test_supplied_vectors_are_evaluated_with_supplied_queries(tmp_path, prefect):
    for name, vectors in {"items": np.eye(4), "asked": np.eye(4)[[0, 1, 2, 2]] + 0.1}.items():
        table = pa.table({"id": list("wxyz"), "vector": vectors.tolist(), "label": list("abcd")})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    command("reindex", tmp_path / "items.parquet", "--store", tmp_path / "store")
    found = command("evaluate", tmp_path / "store", "--queries", tmp_path / "asked.parquet", "--json").json
    assert found["label"]["recall@1"] == 0.75
    assert found["worst_labels"] == [{"label": "d", "queries": 1, "recall_at_1": 0.0, "mistaken_for": "c"}]


def test_duplicates_are_listed_and_exported(shop, tmp_path):
    rows = shop.rows()
    shutil.copyfile(shop.folder / rows[0]["uri"], shop.folder / "copy.jpg")
    shop.write([*rows, rows[0] | {"uri": "copy.jpg", "label": "=1+1"}])
    shop.reindex()
    asked = ("duplicates", shop.store, "--threshold", 0.99999)
    found = command(*asked, "--json", "--output", tmp_path / "groups.parquet").json
    assert ({row["id"] for row in found["table"]}, found["precision"]) == ({rows[0]["uri"], "copy.jpg"}, 0)
    assert pq.read_table(tmp_path / "groups.parquet").to_pylist() == found["table"]
    assert "copy.jpg" in command(*asked).out
    command(*asked, "--output", tmp_path / "groups.csv")
    with (tmp_path / "groups.csv").open(newline="") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {rows[0]["label"], "'=1+1"}
    assert ".csv or .parquet" in command(*asked, "--output", tmp_path / "groups.xlsx", status=2).err
