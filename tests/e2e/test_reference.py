"""The gate checks stored vectors against an independent reference, and wrong ones can be made again."""

import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import lookalike
from lookalike.gate import verifying
from lookalike.model.reference import Reference
from lookalike.tasks import indexing
from tests.support.faults import planted
from tests.support.pictures import textured
from tests.support.runs import assert_same_items, command, picture, refusing

WRONG = "integrity: Images embedded afresh by the reference that have another vector"


def add_textured(shop, count, seed):
    names = shop.add(count, seed)
    for number, name in enumerate(names):
        (shop.folder / name).write_bytes(textured(seed, number))
    return names


def by_reference(shop):
    names = [row["uri"] for row in shop.rows()]
    vectors = Reference(shop.model).images([(shop.folder / name).read_bytes() for name in names])
    return dict(zip(names, vectors, strict=True))


@pytest.mark.parametrize("fault", ["forward", "resize", "crop"])
def test_a_fault_that_the_worker_misses_is_refused_until_its_vectors_are_made_again(shop, fault):
    live = shop.first_night()["version"]
    add_textured(shop, 12, seed=1)
    with planted(fault):
        outcome = command("reindex", shop.catalogue, "--store", shop.store, "--json", status=3)
    assert WRONG in refusing(outcome.json)
    assert "made on cpu in" in outcome.err
    assert "--re-embed" in outcome.err
    assert WRONG in refusing(shop.reindex(status=3))
    assert shop.live() == live

    assert shop.reindex("--re-embed", "--accept", "label-recall")["embedded"] == 72
    assert_same_items(shop.items(), by_reference(shop))


def test_one_wrong_vector_in_a_hundred_is_found_and_a_rerun_does_not_pass_by_luck(shop, monkeypatch):
    shop.add(450)
    monkeypatch.setattr(verifying, "_SPARE_S", 1e9)
    with planted("forward", one_in=100):
        shop.run("backfill")
    assert WRONG in refusing(shop.reindex(status=3))
    monkeypatch.setattr(verifying, "_MOST_NEW", 1)
    assert WRONG in refusing(shop.reindex(status=3))


def test_vectors_that_went_live_wrong_leave_the_index_also_after_an_interruption(shop, monkeypatch):
    expected = by_reference(shop)
    with monkeypatch.context() as patch, planted("forward", one_in=4):
        patch.setattr("lookalike.model.reference.wrong", lambda cosines: cosines < -2)
        patch.setattr("lookalike.gate.integrity._SAME_PICTURE", -1)
        shop.reindex()
    with monkeypatch.context() as patch:
        patch.setattr(indexing, "train_index", lambda *_: 1 / 0)
        shop.reindex("--re-embed", status=1)

    assert shop.reindex()["status"] == "published"
    assert_same_items(shop.items(), expected)


def test_parts_say_what_made_them_and_can_be_set_aside_by_that(shop):
    first = shop.reindex("--precision", "fp32")
    shop.add(3)
    second = shop.reindex()
    old, new = (pq.read_table(part).to_pylist()[0] for part in sorted(Path(shop.store, "vectors").rglob("*.parquet")))

    assert (old["device"], old["precision"]) == (first["device"], first["precision"]) == ("cpu", "fp32")
    assert lookalike.open(shop.store).manifest.precision == second["precision"] == new["precision"]
    assert shop.reindex("--re-embed", "--dry-run")["images"] == 63
    assert shop.reindex("--re-embed-device", "cuda")["status"] == "unchanged"
    assert shop.reindex("--re-embed-since", new["seen"].isoformat())["embedded"] == 3


def test_images_that_changed_under_the_same_size_and_time_are_read_again(shop):
    def write(seed):
        for number, row in enumerate(shop.rows()[:60]):
            (shop.folder / row["uri"]).write_bytes(picture(seed, number).ljust(1000))
            os.utime(shop.folder / row["uri"], (1, 1))

    write(1)
    shop.reindex()
    write(2)
    shop.add(1, seed=3)
    outcome = command("reindex", shop.catalogue, "--store", shop.store, "--accept", "label-recall", "--json")

    assert "every image is read again" in outcome.err
    assert outcome.json["embedded"] == 61
    assert_same_items(shop.items(), by_reference(shop))


def test_an_image_that_is_edited_during_the_run_costs_only_itself(shop, monkeypatch):
    train = indexing.train_index

    def edit_then_train(*arguments):
        monkeypatch.setattr(indexing, "train_index", train)
        (shop.folder / shop.rows()[0]["uri"]).write_bytes(picture(5))
        return train(*arguments)

    shop.write(shop.rows()[:30])
    monkeypatch.setattr(indexing, "train_index", edit_then_train)
    outcome = command("reindex", shop.catalogue, "--store", shop.store, "--model", shop.model, "--json")
    assert "every image" not in outcome.err
    assert_same_items(shop.items(), by_reference(shop))


def test_a_check_that_could_not_run_is_never_shown_as_passed(shop):
    shop.first_night()
    shop.write(shop.rows()[1:])
    lowered = shop.reindex("--max-image-pixels", 2000)
    assert [finding for finding in lowered["findings"] if "afresh" in finding["rule"]] == []
    assert "not checked" in lowered["not_run"][0]
    assert "Not checked" in Path(lowered["report"]).read_text()

    shop.add(11)
    shop.run("backfill")
    assert "coverage: New vectors left unchecked" in refusing(shop.reindex("--max-image-pixels", 2000, status=3))


def test_a_wrong_vector_is_not_cleared_by_its_image_being_out_of_reach(shop, monkeypatch):
    staged = shop.reindex("--stage")["version"]
    shop.add(1)
    with planted("forward"):
        assert WRONG in refusing(shop.reindex(status=3))
    assert WRONG in refusing(shop.reindex("--max-image-pixels", 2000, status=3))

    shop.reindex("--re-embed", "--stage")
    assert "coverage.unverified" in command("promote", shop.store, staged, status=3).err


def test_a_live_vector_that_was_found_wrong_stops_quiet_nights_and_promotions(shop, monkeypatch):
    with monkeypatch.context() as patch, planted("forward"):
        patch.setattr("lookalike.gate.judging._check_vectors", lambda *_: ([], []))
        shop.reindex()
        rows = shop.rows()
        shop.write(rows[1:])
        staged = shop.reindex("--stage")["version"]
    assert WRONG in refusing(shop.reindex(status=3))

    shop.write(rows)
    assert WRONG in refusing(shop.reindex(status=3))
    assert "a later gate found wrong" in command("promote", shop.store, staged, status=3).err


def test_making_vectors_again_is_refused_where_it_would_do_harm(shop, tmp_path):
    assert "--sample" in shop.reindex("--re-embed", "--sample", 10, status=2)
    (tmp_path / "settings.toml").write_text("re_embed = true")
    assert "every night" in shop.reindex("--config", tmp_path / "settings.toml", status=2)
