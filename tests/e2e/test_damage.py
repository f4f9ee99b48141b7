"""Damage to what is stored is noticed by the next night, and mended where the store or a source allows."""

import json
import shutil
from pathlib import Path

import pytest

import lookalike
from lookalike.io import storage
from lookalike.store import checksums
from lookalike.store.store import Store
from lookalike.tasks import releasing
from tests.support.models import make_tiny_model
from tests.support.runs import assert_same_items, command, damage, refusing, snapshot

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def shop(shop):
    shop.write(shop.rows()[::2])
    return shop


def assert_downloads(shop, tmp_path):
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    command("download", shop.store, tmp_path / "copy")
    name = shop.rows()[0]["uri"]
    assert lookalike.open(tmp_path / "copy").search(shop.folder / name)[0].id == name


def test_a_quiet_night_mends_any_one_file(shop, root, tmp_path):
    shop.store = f"{root}/store"
    model, expected = shop.reindex()["model"], shop.items()
    cases = [
        ("versions/{live}/items.parquet", "remove", "published"),
        ("versions/{live}/index.faiss", "flip", "published"),
        ("versions/{live}/model/model.safetensors", "flip", "unchanged"),
        ("versions/{live}/manifest.json", "flip", "unchanged"),
        (f"models/{model}/model.safetensors", "flip", "unchanged"),
        (f"models/{model}/lookalike.json", "remove", "unchanged"),
        ("releases/00000003.json", "cut", "unchanged"),
        ("releases/00000003.json", "remove", "unchanged"),
        ("lookalike-store.json", "cut", "unchanged"),
    ]
    for name, how, status in cases:
        damage(f"{shop.store}/{name.format(live=shop.live())}", how)
        run = shop.reindex()
        assert (run["status"], run["embedded"], len(run["damage"])) == (status, 0, 1), name
        assert_downloads(shop, tmp_path)
    assert shop.reindex()["damage"] == []
    assert_same_items(shop.items(), expected)


def test_a_quiet_night_finds_a_flipped_vector(shop):
    shop.reindex("--shard-images", 10)
    damage(min(Path(shop.store, "vectors").rglob("*.parquet")), "flip")
    run = shop.reindex()
    assert (run["status"], run["embedded"]) == ("unchanged", 10)
    assert "vector part" in run["damage"][0]


def test_a_lost_baseline_does_not_let_a_bad_night_through(shop):
    live = shop.first_night()["version"]
    shutil.rmtree(Path(shop.store, "versions", live))
    shop.write(shop.rows()[:10])
    run = shop.reindex(status=3)
    assert refusing(run) == ["coverage: Live items that vanished"]
    assert "by their number alone" in run["not_run"][0]


def test_a_model_with_no_sound_copy_is_refused_until_one_is_named(shop, tmp_path):
    source = shop.model
    shop.model = shutil.copytree(source, tmp_path / "moved")
    live = shop.reindex()["version"]
    shop.add(1)

    def damage_every_copy():
        for path in Path(shop.store).rglob("model.safetensors"):
            damage(path, "cut")

    damage_every_copy()
    assert shop.reindex("--stage")["status"] == "staged"  # From where it first came.
    damage_every_copy()
    shutil.rmtree(shop.model)
    assert "no sound copy" in shop.reindex(status=1)
    assert shop.live() == live
    assert shop.reindex("--model", source)["embedded"] == 0
    assert_downloads(shop, tmp_path)


def test_weights_that_went_live_damaged_in_the_first_release_are_caught_by_their_fingerprint(prefect, tmp_path):
    old = shutil.copytree(FIXTURES / "format-1", tmp_path / "old")
    first, live = sorted((old / "store" / "versions").iterdir())
    for path in [*(old / "store" / "models").glob("*/model.safetensors"), live / "model" / "model.safetensors"]:
        damage(path, "flip")
    manifest = json.loads((live / "manifest.json").read_text())
    manifest["files"]["model/model.safetensors"] = vars(checksums.describe(path))
    (live / "manifest.json").write_text(json.dumps(manifest))
    night = ("reindex", old / "catalogue.csv", "--store", old / "store", "--json")

    assert "no sound copy" in command(*night, status=1).err
    assert command(*night, "--model", first / "model").json["status"] == "published"
    weights = lookalike.open(old / "store").folder / "model" / "model.safetensors"
    assert weights.read_bytes() == (first / "model" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("every_time", [False, True])
def test_a_file_that_arrives_damaged_never_goes_live(shop, root, tmp_path, monkeypatch, every_time):
    shop.store = f"{root}/store"
    live = shop.reindex()["version"]
    shop.add(1)

    def spoiling(write):
        def spoilt(source, target, **options):
            write(source, target, **options)
            if target.startswith(f"{shop.store}/versions") and target.endswith("index.faiss"):
                storage.write_bytes(target, storage.read_bytes(target)[:-1] + b"?")

        return spoilt

    monkeypatch.setattr(storage, "copy", spoiling(storage.copy))
    if every_time:
        monkeypatch.setattr(storage, "upload", spoiling(storage.upload))
        assert "not the file that the gate judged" in shop.reindex(status=1)
    else:
        shop.reindex()
    assert (shop.live() == live) == every_time
    assert_downloads(shop, tmp_path)


def test_a_file_that_changes_after_the_gate_never_goes_live(shop, monkeypatch):
    describe = releasing.report

    def damage_then_describe(run, candidate, *rest):
        damage(candidate.folder / "model" / "model.safetensors", "flip")
        return describe(run, candidate, *rest)

    monkeypatch.setattr(releasing, "report", damage_then_describe)
    assert "not the file that the gate judged" in shop.reindex(status=1)
    assert shop.live() is None


def test_a_damaged_version_is_neither_promoted_nor_rolled_back_to(shop):
    first = shop.first_night()["version"]
    shop.add(1)
    live = shop.reindex()["version"]
    damage(Path(shop.store, "versions", first, "index.faiss"), "flip")
    for arguments in ("promote", shop.store, first), ("rollback", shop.store):
        assert "index.faiss is missing or does not match" in command(*arguments, status=1).err
    assert shop.live() == live


def test_damaged_records_are_listed_and_pruned_and_stop_nothing_else(shop):
    first = shop.first_night()["version"]
    shop.add(1)
    live = shop.reindex()["version"]
    for name in f"versions/{first}/manifest.json", f"spares/{first}.json", "releases/00000001.json":
        damage(Path(shop.store, name), "cut")

    listed = command("versions", shop.store, "--json").json
    assert {each["version"]: each["status"] for each in listed} == {first: "damaged", live: "live"}
    assert "damaged" in command("versions", shop.store).out
    assert command("prune", shop.store, "--grace-days", 0, "--json").json["versions"] == [first]

    for name in "releases/00000003.json", "spares/release.json":
        damage(Path(shop.store, name), "cut")
    assert "promote it" in shop.reindex(status=1)
    command("promote", shop.store, live)
    assert shop.reindex()["status"] == "unchanged"


def test_readers_change_nothing_in_a_damaged_store(shop, tmp_path):
    live = shop.first_night(with_queries=True)["version"]
    for part in Path(shop.store, "vectors").rglob("*.parquet"):
        damage(part, "cut")
    damage(Path(shop.store, "releases", "00000001.json"), "cut")
    before = snapshot(shop.store)

    assert shop.reindex("--dry-run", "--re-embed")["images"] == shop.reindex("--dry-run")["images"] == 30
    assert command("evaluate", shop.store, "--json").json["queries"]["used"] == 12
    command("prune", shop.store, "--grace-days", 0, "--dry-run")
    command("download", shop.store, tmp_path / "copy")
    command("duplicates", shop.store)

    assert shop.live() == live
    assert snapshot(shop.store) == before


def test_a_fault_in_the_caller_is_not_taken_for_damage(shop):
    backbone, store = shop.first_night()["model"], Store(shop.store, writable=True)
    before = store.vectors(backbone).entries()
    with pytest.raises(ValueError, match="invalid literal"):
        store.vectors(backbone).read(before[0].name, lambda _: int("a fault"))
    assert store.vectors(backbone).entries() == before


def test_a_last_record_that_is_lost_with_its_spare_does_not_bring_back_the_version_before(shop):
    shop.first_night()
    shop.add(1)
    live = shop.reindex()["version"]
    for name in "releases/00000002.json", "spares/release.json":
        damage(Path(shop.store, name), "remove")
    assert "promote it" in shop.reindex(status=1)
    command("promote", shop.store, live)
    assert shop.live() == live


def test_a_store_whose_model_is_lost_can_roll_out_another_with_consent(shop, tmp_path):
    shop.model = shutil.copytree(shop.model, tmp_path / "moved")
    shop.reindex()
    shutil.rmtree(shop.model)
    for path in Path(shop.store).rglob("model.safetensors"):
        damage(path, "cut")
    rollout = ("rollout", "--model", make_tiny_model(tmp_path / "other", seed=1))

    assert "rollout: The live model" in refusing(shop.run(*rollout, status=3))
    assert shop.run(*rollout, "--accept", "rollout.baseline")["status"] == "published"
    assert_downloads(shop, tmp_path)


def test_a_first_release_version_whose_report_shows_held_out_photos_is_replaced(prefect, tmp_path):
    old = shutil.copytree(FIXTURES / "format-1", tmp_path / "old")
    path = max((old / "store" / "versions").iterdir()) / "manifest.json"
    night = ("reindex", old / "catalogue.csv", "--store", old / "store", "--json")
    manifest = json.loads(path.read_text())
    manifest["gate"]["queries"]["kind"] = "held-out"
    path.write_text(json.dumps(manifest))

    assert command(*night).json["status"] == "published"
    assert "held-out photos" in command("rollback", old / "store").err
