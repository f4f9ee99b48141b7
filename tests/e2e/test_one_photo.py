"""From a catalogue with one photo a product to a live, tuned model."""

import csv
from pathlib import Path

import pytest
from PIL import Image

import lookalike
from lookalike.demo import draw_catalogue
from lookalike.images.decoding import content_hash
from lookalike.quality.trained_on import read_trained_on
from tests.support.runs import Shop, command, picture

BRIEFLY = ("--steps", 2, "--max-scenes", 16)


@pytest.fixture
def studio(tmp_path, tiny_model, prefect):
    draw_catalogue(tmp_path / "shop", labels=12, per_label=1, queries_per_label=3, size=64)
    return Shop(tmp_path / "shop", str(tmp_path / "store"), tiny_model)


def write_log(shop, rows):
    with (shop.folder / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("uri", "label"), *rows])
    return shop.folder / "log.csv"


def test_without_real_queries_the_model_is_staged_and_with_them_it_is_judged(studio):
    rows = studio.rows()
    studio.write([{"uri": row["uri"]} for row in rows])
    live = studio.reindex()["version"]
    tuned = studio.run("finetune", *BRIEFLY, "--rollout")
    assert (tuned["status"], studio.live()) == ("staged", live)
    assert (tuned["training"]["counts"]["labels"], tuned["training"]["counts"]["scenes"]) == (4, 16)
    assert list(tuned["metrics"]) == ["index"]
    assert "would settle a gain of ten points" in tuned["not_run"][0]

    studio.write(rows)
    judged = studio.run("rollout", "--model", tuned["model"], "--queries", studio.queries, status=3)
    groups = judged["breakdown"]["by_training"]
    assert [(each["name"], each["queries"]) for each in groups] == [("in training", 12), ("not in training", 24)]
    assert sum(each["live"] * each["queries"] for each in groups) / 36 == pytest.approx(
        judged["live_metrics"]["label"]["recall@1"], abs=1e-3
    )
    assert "not in training" in Path(judged["report"]).read_text()

    command("promote", studio.store, tuned["version"])
    assert studio.reindex()["status"] == "published"
    assert "not in training" in command("evaluate", studio.store, "--queries", studio.queries).out
    asked = ("search", studio.store, "--image", studio.folder / rows[0]["uri"], "--min-score")
    assert [hit["uri"].endswith(rows[0]["uri"]) for hit in command(*asked, 0.9995, "--json").json] == [True]


def test_a_log_chooses_the_sampled_products_and_is_never_stored(studio):
    rows = studio.rows()
    studio.write([{"id": row["label"], "uri": row["uri"]} for row in rows])
    uris = [f"queries/{row['label']}/00.jpg" for row in rows]
    log = write_log(studio, [(uris[5], rows[5]["label"]), (uris[6], "not sold"), (uris[7], "")])
    assert "Run `lookalike reindex` first" in studio.run("finetune", *BRIEFLY, "--photos", log, status=2)

    studio.reindex()
    candidates = lookalike.open(studio.store).search(studio.folder / uris[7], k=3)
    tuned = studio.run("finetune", *BRIEFLY, "--photos", log, "--train", "head", "--rollout")
    counts = tuned["training"]["counts"]
    assert (counts["labelled_photos"], counts["unlabelled_photos"], tuned["indexed"]) == (1, 1, 12)
    called_for = [studio.folder / rows[5]["uri"], *(Path(hit.uri) for hit in candidates)]
    products = read_trained_on(Path(studio.store, "models", tuned["model"]), "product")
    assert {content_hash(path.read_bytes()).rstrip(b"\0") for path in called_for} <= set(products)
    stored = b"".join(path.read_bytes() for path in Path(studio.store).rglob("*") if path.is_file())
    assert b"queries/" not in stored
    assert b"log.csv" not in stored


def test_queries_may_name_items_and_are_not_trained_on_even_when_saved_again(studio):
    rows = studio.rows()
    studio.write([{"id": row["label"], "uri": row["uri"]} for row in rows])
    Image.open(studio.folder / f"queries/{rows[0]['label']}/00.jpg").resize((56, 56)).save(studio.folder / "again.jpg")
    (studio.folder / "new.jpg").write_bytes(picture(1))
    log = write_log(studio, [("again.jpg", rows[0]["label"]), ("new.jpg", rows[1]["label"])])
    tuned = studio.run("finetune", *BRIEFLY, "--photos", log, "--queries", studio.queries, "--rollout")
    assert (tuned["status"], tuned["queries"]["used"]) == ("published", 36)
    assert tuned["training"]["counts"]["labelled_photos"] == 1
    assert "compared with none" in tuned["not_run"][0]
    compared = command("compare", studio.catalogue, "--queries", studio.queries, "--model", studio.model, "--json")
    assert compared.json["queries"]["used"] == 36


def test_a_log_that_is_in_the_catalogue_or_names_no_product_is_refused(studio):
    rows = studio.rows()
    for logged, cause in [
        ((rows[0]["uri"], ""), "are items of the catalogue"),
        ((f"queries/{rows[0]['label']}/00.jpg", "Unsold"), "such as 'Unsold'"),
        (("absent.jpg", ""), "(not found)"),
    ]:
        assert cause in studio.run("finetune", "--photos", write_log(studio, [logged]), status=2)
