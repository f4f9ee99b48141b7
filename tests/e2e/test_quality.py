import csv
import io
import json
import shutil
import time
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from lookalike.demo import draw_catalogue
from lookalike.images.decoding import content_hash
from lookalike.io.fetch import Fetcher
from lookalike.model import proof
from lookalike.store import parts
from tests.support.models import make_tiny_model
from tests.support.runs import Shop, command, picture, refusing, using_prefect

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


@pytest.fixture
def prefect_with_events(prefect_home):
    with using_prefect(prefect_home) as url:
        yield url


def test_finetune_prints_a_reference_and_announces_it(shop, prefect_with_events):
    prefect = prefect_with_events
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


def in_sizes(shop, count):
    """List each photo once for each of `count` sizes."""
    shop.write([{"id": f"{size}-{row['uri']}"} | row for row in shop.rows() for size in range(count)])


def test_finetune_reads_a_shared_photo_once_and_reserves_only_what_the_gate_can_ask(shop, monkeypatch):
    shutil.copytree(shop.folder / "images", shop.folder / "copy/images")
    shop.write([*shop.rows(), *(row | {"uri": f"copy/{row['uri']}"} for row in shop.rows())])
    in_sizes(shop, 3)
    shop.write([*(rows := shop.rows()), rows[0] | {"id": "placeholder", "label": "another"}])
    shop.reindex()
    read, fetch_many = [], Fetcher.fetch_many
    with monkeypatch.context() as patch:
        patch.setattr(
            Fetcher, "fetch_many", lambda self, addresses: read.extend(addresses) or fetch_many(self, addresses)
        )
        tuned = shop.run("finetune", *BLOCKS)
    counts = tuned["training"]["counts"]
    assert len(read) == len(set(read)) == counts["training"] + counts["validation"] == 59 - counts["reserved"]
    asked = shop.run("rollout", "--model", tuned["model"], "--accept", "rollout")["queries"]
    assert asked["used"] == counts["reserved"] + 1  # The photo with two labels was not trained on either.


@pytest.mark.parametrize("remembered_by", [("reindex",), ("finetune", *HEAD)], ids=["live version", "finetune"])
def test_finetune_stops_when_remembered_queries_cannot_be_read(shop, remembered_by):
    shop.run(*remembered_by, "--queries", shop.queries)
    shop.queries.unlink()
    models = set(Path(shop.store, "models").iterdir())
    assert "Unread queries can't be kept out of training" in shop.run("finetune", *HEAD, "--seed", 1, status=1)
    assert set(Path(shop.store, "models").iterdir()) == models


def test_a_refused_rollout_still_names_the_tuned_model(shop, alerts):
    live = shop.reindex("--queries", shop.queries)["version"]
    refused = shop.run("finetune", *HEAD, "--dim", 2, "--rollout", status=3)
    last = command("status", shop.store, "--json").json["last_runs"]
    assert (last["finetune"]["outcome"], last["rollout"]["outcome"]) == ("done", "refused")
    assert [alert["flow"] for alert in alerts] == ["lookalike-finetune"]
    assert (refused["status"], shop.live()) == ("refused", live)
    assert trained_on(shop, refused["model"])


def test_what_cannot_be_trained_is_refused_with_the_reason(shop):
    assert "at most the 64" in shop.run("finetune", "--dim", 65, status=2)
    rows = shop.rows()
    shop.write([{"uri": row["uri"], "label": row["uri"]} for row in rows])
    assert "at least two images" in shop.run("finetune", "--max-scenes", 0, status=2)
    shop.write([{"id": name, "uri": rows[0]["uri"], "label": name[0]} for name in ("a1", "a2", "b1", "b2")])
    assert "at least two images" in shop.run("finetune", status=2)
    shop.write([{"uri": rows[0]["uri"]}])
    assert "at least two labels or products" in shop.run("finetune", status=2)


def test_evaluate_and_compare_agree_with_the_gate(shop, tmp_path):
    gated = shop.first_night(with_queries=True)["metrics"]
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


@pytest.mark.parametrize("tuned", [False, True], ids=["frozen", "tuned"])
def test_the_gate_evaluate_and_compare_ask_the_same_sample_of_a_catalogue_with_copies(shop, tmp_path, tuned):
    if tuned:
        draw_catalogue(tmp_path / "other", labels=4, per_label=8, size=48)
        shop.model = Shop(tmp_path / "other", shop.store, shop.model).run("finetune", *HEAD)["model"]
    rows = shop.rows()
    twins = [row | {"uri": f"twin-{number}.png"} for number, row in enumerate(rows[::3])]
    for row, twin in zip(rows[::3], twins, strict=True):
        Image.open(shop.folder / row["uri"]).save(shop.folder / twin["uri"])
    shop.write([*rows, *twins])
    in_sizes(shop, 2)

    gated = shop.reindex("--model", shop.model)
    evaluated = command("evaluate", shop.store, "--json").json
    compared = command("compare", shop.catalogue, "--store", shop.store, "--model", shop.model, "--json").json
    assert evaluated["queries"] == compared["queries"] == gated["queries"]
    assert gated["queries"]["used"] == 80
    for measured in evaluated, compared["models"][0]:
        for level in "label", "category":
            assert measured[level].items() >= gated["metrics"][level].items()


def test_compare_asks_with_altered_copies_where_a_label_has_only_one_photo(shop):
    shop.write([{"uri": row["uri"], "label": row["uri"]} for row in shop.rows()[:20]])
    in_sizes(shop, 2)
    queries = command("compare", shop.catalogue, "--model", shop.model, "--json").json["queries"]
    assert (queries["kind"], queries["used"]) == ("altered-copies", 20)


@pytest.mark.parametrize("small_images", [0, 12])
def test_altered_copies_keep_to_a_lowered_pixel_limit_and_to_the_precision(shop, tmp_path, monkeypatch, small_images):
    for number in range(small_images):
        Image.open(io.BytesIO(picture(number))).resize((40, 40)).save(shop.folder / f"{number}.png")
    shop.write([{"uri": row["uri"]} for row in shop.rows()] + [{"uri": f"{n}.png"} for n in range(small_images)])
    other = make_tiny_model(tmp_path / "other", seed=1)
    shop.reindex()
    shop.run("backfill", "--model", other)
    precisions, load = [], proof.load_forward
    monkeypatch.setattr(proof, "load_forward", lambda *given: precisions.append(given[3]) or load(*given))
    monkeypatch.setattr("lookalike.gate.judging._check_vectors", lambda *_: ([], []))

    run = shop.run("rollout", "--model", other, "--max-image-pixels", 2000, "--precision", "fp32", status=3)
    assert [rule.partition(":")[0] for rule in refusing(run)] == ["rollout"]
    assert (run["queries"] or {"used": 0})["used"] == small_images
    assert precisions == [torch.float32, torch.float32][: 2 * small_images]


def test_readers_change_nothing_in_a_store(shop):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path(shop.store).rglob("*")}

    model = shop.reindex("--queries", shop.queries)["model"]
    before = contents()
    command("evaluate", shop.store)
    command("evaluate", shop.store, "--queries", shop.folder / "images", "--labels", "folder")
    command("evaluate", shop.store, "--queries", "none")
    command("compare", shop.catalogue, "--store", shop.store, "--model", model, "--queries", "none")
    command("duplicates", shop.store)
    command("search", shop.store, "--image", shop.folder / shop.rows()[0]["uri"])
    assert contents() == before


@pytest.mark.parametrize(("call", "error"), [("entries", PermissionError), ("read", parts.PartGoneError)])
def test_evaluate_embeds_the_queries_itself_when_their_stored_vectors_are_out_of_reach(shop, monkeypatch, call, error):
    gated = shop.first_night(with_queries=True)
    refusal = mock.Mock(side_effect=error("out of reach"))
    monkeypatch.setattr(parts.Parts, call, refusal)
    measured = command("evaluate", shop.store, "--json").json
    assert refusal.called
    assert measured["queries"] == gated["queries"]
    assert measured["label"]["recall@1"] == gated["metrics"]["label"]["recall@1"]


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
