"""Staging, promotion, rollback, rollout, races and pruning."""

import os
import subprocess
import sys
import time
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lookalike
from lookalike.demo import draw_catalogue
from lookalike.errors import UsageError
from lookalike.io import storage
from lookalike.model.packaging import package_tuned
from lookalike.settings import load_settings
from lookalike.store import checksums
from lookalike.store.releases import Releases
from lookalike.store.versions import Versions
from lookalike.tasks import indexing, releasing
from tests.support.models import DIM, make_tiny_model
from tests.support.runs import assert_same_items, command, refusing, write_vectors


def statuses(shop):
    return {each["version"]: each["status"] for each in command("versions", shop.store, "--json").json}


def night(shop, seed, *options, status=0):
    shop.add(1, seed)
    return shop.reindex(*options, status=status)["version"]


def with_head(shop, folder, head):
    package_tuned(lookalike.open(shop.store).folder / "model", folder, name=folder.name, weights=None, head=head)
    return folder


def twin_of(shop, folder):
    """Other weights that rank images exactly as the shop's model does: every vector is negated."""
    make_tiny_model(folder)
    weights = load_file(folder / "model.safetensors")
    weights |= {name: -weights[name] for name in ("layernorm.weight", "layernorm.bias")}
    save_file(weights, folder / "model.safetensors")
    return folder


def meanwhile(monkeypatch, action):
    """Do `action` once, after the next run has been gated and before it publishes."""
    release = releasing.release

    def interrupted(*arguments):
        monkeypatch.setattr(releasing, "release", release)
        action()
        return release(*arguments)

    monkeypatch.setattr(releasing, "release", interrupted)


def test_a_staged_candidate_can_be_downloaded_and_then_promoted(shop, tmp_path):
    first, staged = shop.first_night()["version"], night(shop, 2, "--stage")
    assert statuses(shop) == {first: "live", staged: "staged"}
    assert command("download", shop.store, tmp_path / "copy", "--version", staged, "--json").json["version"] == staged
    command("promote", shop.store, staged)
    assert statuses(shop) == {first: "superseded", staged: "live"}
    assert shop.reindex()["status"] == "unchanged"


def test_a_rollback_holds_until_something_is_promoted(shop):
    first, second, third = shop.first_night()["version"], night(shop, 2), night(shop, 3)
    assert "hold" in command("rollback", shop.store).out
    assert shop.live() == second
    command("rollback", shop.store)
    assert statuses(shop) == {first: "live", second: "rolled back", third: "rolled back"}
    assert "no earlier version" in command("rollback", shop.store, status=1).err

    held = shop.reindex(status=3)
    assert refusing(held) == ["hold: Hold after a rollback"]
    assert "never been live" in command("rollback", shop.store, "--to", held["version"], status=1).err
    command("promote", shop.store, held["version"])
    assert night(shop, 4) == shop.live()


def test_the_loser_of_a_race_plans_again_and_finds_nothing_left_to_do(shop, root, monkeypatch):
    shop.store = f"{root}/store"
    first, rivals = night(shop, 1), []
    shop.add(2, seed=2)
    meanwhile(monkeypatch, lambda: rivals.append(shop.reindex()))

    loser = shop.reindex()

    assert (rivals[0]["status"], loser["status"], loser["version"]) == ("published", "unchanged", rivals[0]["version"])
    assert statuses(shop) == {first: "superseded", loser["version"]: "live"}


def test_a_run_planned_before_a_rollback_cannot_undo_it(shop, monkeypatch):
    first, _ = shop.first_night()["version"], night(shop, 2)
    shop.add(1, seed=3)
    meanwhile(monkeypatch, lambda: command("rollback", shop.store))
    assert "rolled back during this run" in shop.reindex(status=1)
    assert shop.live() == first


def test_a_run_planned_before_a_rollout_cannot_undo_it(shop, tmp_path, monkeypatch):
    shop.first_night()
    staged, rollouts = night(shop, 2, "--stage"), []
    twin = twin_of(shop, tmp_path / "twin")
    meanwhile(monkeypatch, lambda: rollouts.append(shop.run("rollout", "--model", twin, "--accept", "rollout")))

    assert "model of" in shop.reindex(status=1)
    assert "--accept rollout" in command("promote", shop.store, staged, status=3).err
    assert shop.live() == rollouts[0]["version"]


def test_a_retried_publish_creates_one_version(shop, monkeypatch):
    release = releasing.release
    monkeypatch.setattr(releasing, "release", lambda *arguments: release(*arguments) and release(*arguments))
    version = night(shop, 1)
    assert statuses(shop) == {version: "live"}
    assert sorted(os.listdir(Path(shop.store, "releases"))) == ["00000001.json", "latest"]


def test_consent_lands_only_with_the_release_record(shop, monkeypatch):
    first = shop.first_night()["version"]
    shop.write(shop.rows()[::2])
    version = shop.reindex(status=3)["version"]
    promote, append = ("promote", shop.store, version, "--accept", "coverage"), Releases.append

    def lose_the_race(store, after, *arguments, **keywords):
        append(store, after, "promote", first, "a rival")
        return append(store, after, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Releases, "append", lose_the_race)
        command(*promote, status=1)
    assert statuses(shop) == {first: "live", version: "refused"}
    command("promote", shop.store, version, status=3)

    with monkeypatch.context() as patch:
        patch.setattr(Versions, "write_manifest", lambda *_: 1 / 0)
        command(*promote, status=1)
    newest = command("versions", shop.store, "--json").json[0]
    assert itemgetter("status", "accepted", "refused_by")(newest) == ("live", ["coverage"], [])


def test_a_model_given_to_load_settings_means_what_the_option_does(shop, tmp_path, monkeypatch):
    from lookalike import flows

    old, twin = shop.first_night()["model"], twin_of(shop, tmp_path / "twin")
    places = {"catalogue": shop.catalogue, "store": shop.store, "accept": "rollout"}
    with pytest.raises(UsageError, match="lookalike rollout"):
        flows.reindex(load_settings(**places, model=twin))
    backfilled = flows.backfill(load_settings(**places, model=twin))
    rolled_out = flows.rollout(load_settings(**places, model=twin))
    assert (backfilled.embedded, rolled_out.status) == (60, "published")
    assert backfilled.model == rolled_out.model != old

    monkeypatch.setenv("LOOKALIKE_MODEL", str(shop.model))
    assert flows.reindex(load_settings(**places)).model == rolled_out.model
    with pytest.raises(UsageError, match="Name the model"):
        flows.rollout(load_settings(**places))


def test_a_store_that_ignores_create_only_writes_needs_a_single_writer(shop, monkeypatch):
    monkeypatch.setattr(storage, "create_bytes", storage.write_bytes)
    assert "single_writer" in shop.reindex(status=1)
    assert shop.reindex("--single-writer")["status"] == "published"


@pytest.fixture
def big_shop(shop):
    """Enough queries for a rollout to rule out a two-point loss."""
    draw_catalogue(shop.folder, labels=6, per_label=50, size=64)
    return shop


def test_a_rollout_keeps_the_live_columns_if_the_catalogue_still_has_them(shop, tmp_path):
    plain = shop.rows()
    shop.write([row | {"price": "5", "size": "M"} for row in plain])
    shop.reindex("--keep-columns", "price,size")
    shop.run("rollout", "--model", twin_of(shop, tmp_path / "twin"), "--accept", "rollout")
    assert lookalike.open(shop.store).manifest.kept == ["price", "catalogue_size"]

    shop.write(plain)
    shop.run("rollout", "--model", shop.model, "--accept", "rollout")
    assert lookalike.open(shop.store).manifest.kept == []


def test_each_step_of_a_rollout_and_rollback_uses_the_right_model(big_shop, tmp_path):
    shop, config = big_shop, tmp_path / "lookalike.toml"
    config.write_text(f"catalogue = 'shop/catalogue.csv'\nstore = 'store'\nmodel = '{shop.model}'\njson = true\n")

    def run(*arguments, status=0):
        return command(*arguments, "--config", config, status=status).json

    old, old_vectors = run("reindex"), shop.items()
    new = run("rollout", "--model", twin_of(shop, tmp_path / "twin"))
    assert (new["status"], new["embedded"]) == ("published", 300)
    assert_same_items(shop.items(), {name: -vector for name, vector in old_vectors.items()})
    shop.add(2)
    assert run("reindex")["model"] == new["model"] != old["model"]
    shop.add(3, seed=2)
    assert itemgetter("model", "embedded")(run("backfill")) == (new["model"], 3)
    assert run("rollback", "--to", old["version"])["model"] == old["model"]
    assert_same_items(shop.items(), old_vectors)
    assert lookalike.open(shop.store).search(shop.folder / shop.rows()[0]["uri"])[0].score > 0.99
    assert itemgetter("model", "embedded")(run("reindex", status=3)) == (old["model"], 5)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_worse_model_is_refused_and_an_equal_head_embeds_nothing(big_shop, tmp_path, labelled):
    shop = big_shop
    if not labelled:
        shop.write([{"uri": row["uri"]} for row in shop.rows()])
    live = shop.first_night()["version"]

    worse = shop.run("rollout", "--model", with_head(shop, tmp_path / "narrow", np.eye(2, DIM)), status=3)
    assert refusing(worse)[0].startswith("rollout:")
    assert worse["queries"]["kind"] == ("catalogue-sample" if labelled else "altered-copies")
    assert shop.live() == live

    equal = shop.run("rollout", "--model", with_head(shop, tmp_path / "mirror", -np.eye(DIM)))
    assert (equal["status"], equal["embedded"]) == ("published", 0)


def test_too_few_queries_cannot_clear_a_rollout(shop, tmp_path):
    shop.first_night(with_queries=True)
    run = shop.run("rollout", "--model", twin_of(shop, tmp_path / "twin"), status=3)
    assert any("too few" in finding["value"] for finding in run["findings"] if not finding["passed"])


def test_prune_spares_the_last_week_and_keeps_every_vector(shop, root):
    shop.store = f"{root}/store"
    first, second, third = (night(shop, seed, "--shard-images", 20) for seed in (1, 2, 3))
    before = shop.items()

    def prune(*options):
        return command("prune", shop.store, "--keep", 2, "--json", *options).json

    assert itemgetter("versions", "parts")(prune()) == ([], 0)
    assert prune("--grace-days", 0, "--dry-run")["versions"] == [first]
    assert first in statuses(shop)
    assert itemgetter("versions", "parts")(prune("--grace-days", 0)) == ([first], 6)

    assert statuses(shop) == {second: "superseded", third: "live"}
    assert not storage.list_files(f"{shop.store}/versions/{first}")
    assert len(storage.list_files(f"{shop.store}/vectors")) == 1
    assert "pruned" in command("rollback", shop.store, "--to", first, status=1).err
    rebuilt = shop.reindex("--index", "hnsw", "--queries", "none")
    assert (rebuilt["embedded"], shop.reindex("--dry-run")["images"]) == (0, 0)
    assert_same_items(shop.items(), before)


def test_prune_clears_old_leftovers_but_not_those_of_a_running_job(shop):
    shop.first_night()
    paths = [Path(shop.store, kind, age, "file") for kind in ("runs", "versions") for age in ("old", "new")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text("x")
        os.utime(path, (0, time.time() - (8 * 86400 if "old" in path.parts[-2] else 0)))
    command("prune", shop.store)
    assert [path.exists() for path in paths] == [False, True, False, True]


@pytest.mark.parametrize("moment", [(checksums, "mismatches"), (Releases, "append")], ids=["upload", "record"])
def test_no_prune_breaks_a_run_that_is_publishing(shop, root, monkeypatch, tmp_path, moment):
    shop.store = f"{root}/store"
    night(shop, 1)
    twin = shop.run("backfill", "--model", twin_of(shop, tmp_path / "twin"))["model"]
    step, pruned = getattr(*moment), []

    def prune_first(*arguments, **keywords):
        monkeypatch.setattr(*moment, step)
        now = ("prune", shop.store, "--grace-days", 0, "--keep", 1, "--json")
        command(*now, "--model", twin, status=(0, 2))
        pruned.append(command(*now).json)
        return step(*arguments, **keywords)

    meanwhile(monkeypatch, lambda: monkeypatch.setattr(*moment, prune_first))
    run = shop.run("rollout", "--model", twin, "--accept", "rollout")

    assert pruned[0]["versions"] == []
    assert storage.list_files(f"{shop.store}/vectors/{twin}")
    assert command("download", shop.store, tmp_path / "copy", "--json").json["version"] == run["version"]


def test_prune_clears_checkpoints_refused_vectors_and_a_dead_run(prefect, tmp_path):
    store, table = tmp_path / "store", tmp_path / "v.parquet"
    for dim, status in (8, 0), (16, 2):
        write_vectors(table, np.random.default_rng(0).standard_normal((50, dim)), map(str, range(50)))
        command("reindex", table, "--store", store, status=status)
    storage.write_bytes(str(store / "checkpoints" / "0123456789abcdef.safetensors"), b"x")
    script = "import sys; from lookalike.store import layout, leases; leases.Lease(layout.Layout(sys.argv[1]), 'dead')"
    subprocess.run([sys.executable, "-c", script, store], check=True)

    command("prune", store, "--grace-days", 0)

    assert [os.listdir(store / kind) for kind in ("vectors", "checkpoints", "runs")] == [["supplied-8"], [], []]


def test_a_model_goes_only_when_named_and_a_head_keeps_its_backbone(shop, tmp_path):
    backbone = shop.first_night()["model"]
    spare = shop.run("backfill", "--model", make_tiny_model(tmp_path / "spare", seed=3))["model"]
    head = shop.run("rollout", "--model", with_head(shop, tmp_path / "head", -np.eye(DIM)), "--accept", "rollout")
    now = ("prune", shop.store, "--grace-days", 0, "--keep", 1, "--json")

    assert command("prune", shop.store, "--model", spare, "--json").json["spared"] == [spare]
    assert command(*now).json["models"] == []
    assert "backbone" in command(*now, "--model", backbone, status=2).err
    assert "is used by" in command(*now, "--model", head["model"], status=2).err
    assert command(*now, "--model", spare).json["models"] == [spare]
    assert os.listdir(Path(shop.store, "vectors")) == [backbone]
    assert sorted(os.listdir(Path(shop.store, "models"))) == sorted([backbone, head["model"]])


def test_a_run_survives_a_prune_that_compacts_its_parts(shop, monkeypatch):
    night(shop, 1, "--shard-images", 20)
    train = indexing.train_index

    def prune_then_train(*arguments):
        monkeypatch.setattr(indexing, "train_index", train)
        assert command("prune", shop.store, "--grace-days", 0, "--json").json["parts"] > 1
        return train(*arguments)

    monkeypatch.setattr(indexing, "train_index", prune_then_train)
    shop.add(2, seed=2)
    run = shop.reindex()
    assert (run["status"], run["embedded"], run["indexed"]) == ("published", 2, 63)


def test_a_staged_rollout_can_be_promoted_after_its_baseline_is_pruned(shop, tmp_path):
    first = shop.first_night()["version"]
    staged = shop.run("rollout", "--model", twin_of(shop, tmp_path / "twin"), "--stage", "--accept", "coverage,rollout")
    night(shop, 2)
    assert command("prune", shop.store, "--keep", 1, "--grace-days", 0, "--json").json["versions"] == [first]
    before = Path(staged["report"]).with_name("manifest.json").read_text()
    command("promote", shop.store, staged["version"])
    assert Path(staged["report"]).with_name("manifest.json").read_text() == before


def test_the_night_after_a_rollout_is_measured_as_the_rollout_left_it(big_shop):
    big_shop.first_night()
    big_shop.run("finetune", "--train", "head", "--dim", 4, "--rollout", "--accept", "rollout")
    big_shop.add(1)
    compared = [each for each in big_shop.reindex()["findings"] if each["check"] == "label-recall"]
    assert [float(each["value"]) for each in compared] == pytest.approx(
        [float(each["live"]) for each in compared], abs=0.02
    )
    assert len(compared) == 3


def test_the_live_model_can_be_rolled_out_with_another_fit(shop):
    cropped = shop.first_night()["model"]
    padded = shop.run("rollout", "--fit", "pad", "--accept", "rollout")
    assert (padded["embedded"], lookalike.open(shop.store).manifest.model.preprocessing.fit) == (60, "pad")
    assert lookalike.open(shop.store).manifest.model.name == str(shop.model)
    assert shop.reindex("--model", shop.model)["model"] == padded["model"] != cropped
