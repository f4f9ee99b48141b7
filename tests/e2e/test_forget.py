"""A photo that is taken down leaves the store and its downloads, and nothing brings it back."""

import hashlib
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lookalike
from lookalike.forgetting.naming import Request
from lookalike.forgetting.takedown import forget
from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.settings import load_settings
from lookalike.store import parts, switching, versions
from lookalike.store.cache import cache_folder
from lookalike.store.store import Store
from lookalike.tasks import indexing
from lookalike.training import trainer
from tests.support.data_sets import img2dataset_tar
from tests.support.indexes import clustered
from tests.support.models import make_tiny_model
from tests.support.runs import Shop, command, damage, picture
from tests.support.traces import files_in, holders, traces_of

_FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
_ID = "images/orange-plain-shirt/00.jpg"
"""In both of the fixture's versions."""


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(_FIXTURE / "store", tmp_path / "store")


@pytest.fixture(scope="module")
def old_traces():
    return traces_of(_FIXTURE / "store", _FIXTURE / _ID, _ID)


def ids_in(source, version=None):
    return lookalike.open(source, version).items["id"].to_pylist()


def listed(store):
    return [(each["status"], each["indexed"]) for each in command("versions", store, "--json").json]


def take_down(store, **request):
    return forget(load_settings(store=str(store)), Request(**request))


def test_a_photo_leaves_a_store_on_hold_and_stays_out_under_any_name(shop, tmp_path):
    rows = shop.rows()
    shop.write(rows[::2])
    shop.reindex("--queries", shop.queries)
    name, query = lookalike.open(shop.store).items["id"][0].as_py(), next((shop.folder / "queries").rglob("*.jpg"))
    content = (shop.folder / name).read_bytes()
    (shop.folder / "images/twin.jpg").write_bytes(content)
    shop.write([*rows, rows[0] | {"uri": "images/twin.jpg"}])
    second = shop.reindex()["version"]
    shop.run("backfill", "--model", make_tiny_model(tmp_path / "next", seed=1))
    command("download", shop.store, tmp_path / "copy")
    command("rollback", shop.store)
    command("download", shop.store, tmp_path / "copy")
    refused = shop.reindex(status=3)["version"]
    part = next(Path(shop.store).glob("vectors/*/*.parquet")).read_bytes()
    for stray in (
        "damaged/part.parquet",
        "checkpoints/1.safetensors",
        "runs/dead/rows",
        "versions/20270101-000000-abcdef/a",
    ):
        storage.write_bytes(join(shop.store, stray), part)
    traces = traces_of(shop.store, shop.folder / name, name, "twin.jpg")
    traces += traces_of(shop.store, query, query.relative_to(shop.folder))
    assert {each.split("/")[0] for each in holders(shop.store, traces)} >= {"versions", "vectors", "reports"}
    hidden = shop.folder.rename(tmp_path / "hidden")
    arguments = ("forget", shop.store, "--id", name, "--uri", query, "--json")

    before = files_in(shop.store)
    planned = command(*arguments, "--dry-run").json
    assert files_in(shop.store) == before
    done = command(*arguments).json

    assert holders(shop.store, traces) == []
    assert done["vectors"] == planned["vectors"] >= 3 and (done["held"], done["models"]) == (True, [])
    assert [each["ids"] for each in done["versions"]] == [each["ids"] for each in planned["versions"]]
    assert done["files"] == planned["files"]
    assert listed(shop.store) == [("refused", 59), ("rolled back", 59), ("live", 29)]
    assert list(shop.rejected().values()) == ["taken down"]
    assert "taken down" in command("explain", shop.store, name).out
    assert holders(tmp_path / "copy", traces)
    command("download", shop.store, tmp_path / "copy")
    assert holders(tmp_path / "copy", traces) == [] and len(ids_in(tmp_path / "copy")) == 29
    assert command("promote", shop.store, refused, "--json").json["version"].startswith(f"{refused}.")
    command("rollback", shop.store, "--to", second)
    assert len(ids_in(shop.store)) == 59
    assert "has taken its place" in command("search", shop.store, "--id", "x", "--version", second, status=1).err

    hidden.rename(shop.folder)
    (shop.folder / "images/again.jpg").write_bytes(content)
    shop.write([*shop.rows(), rows[0] | {"uri": "images/again.jpg"}])
    strict = ("--tolerated-images", 0, "--max-rejected", 0, "--max-new-rejected", 0, "--max-vanished", 0)
    night = shop.reindex("--accept", "hold", *strict)
    assert (night["status"], night["embedded"], night["indexed"], night["rejected"]) == ("published", 0, 59, 3)
    assert shop.run("reindex", "--dry-run")["images"] == 0
    assert holders(shop.store, [*traces, b"again.jpg"]) == []

    (shop.folder / "images/twin.jpg").unlink()
    (shop.folder / name).write_bytes(picture(5))
    assert shop.reindex(*strict)["embedded"] == 1
    assert name in ids_in(shop.store) and list(shop.rejected().values()) == ["taken down"] * 2
    command("forget", shop.store, "--image", shop.folder / "images/again.jpg")
    assert name in ids_in(shop.store) and holders(shop.store, [b"twin.jpg"]) == []


def test_a_store_of_the_first_release_is_cleared_on_s3_and_in_this_machines_cache(s3, old_traces):
    for name, data in files_in(_FIXTURE / "store").items():
        storage.write_bytes(join(s3, name), data)
    earlier = command("versions", s3, "--json").json[1]["version"]
    assert _ID in ids_in(s3, earlier) and _ID in ids_in(s3)
    cache = cache_folder(Store(s3), "versions")

    said = command("forget", s3, "--image", _FIXTURE / _ID).out

    assert "Removed 1 item from" in said and _ID in said and "No stored model" in said
    assert len(ids_in(s3)) == 11 and holders(s3, old_traces) == holders(cache, old_traces) == []
    command("rollback", s3)
    photos = [_FIXTURE / name for name in ids_in(s3)]
    assert [hits[0].id for hits in lookalike.open(s3).search(photos, k=1)] == ids_in(s3) and len(photos) == 8


class Killed(BaseException):
    pass


def test_it_can_be_killed_at_any_write_and_repeated(tmp_path, old_traces):
    def dying(call):
        def run(location, *arguments):
            # The copies of a model's files are all alike, so one is enough.
            is_alike = call.__name__ == "copy" and "/model/" in location and "config" not in location
            if (not is_alike and next(calls) >= moment) or dead:
                dead.append(True)
                raise Killed
            return call(location, *arguments)

        return run

    writes = ["write_bytes", "create_bytes", "copy", "delete", "delete_tree"]
    for moment in itertools.count(2, 1 if os.environ.get("TEST_SLOW") else 7):
        store = shutil.copytree(_FIXTURE / "store", tmp_path / str(moment))
        calls, dead = itertools.count(), []
        try:
            with mock.patch.multiple(storage, **{name: dying(getattr(storage, name)) for name in writes}):
                take_down(store, ids=[_ID])
            break
        except Killed:
            shutil.rmtree(store / "runs", ignore_errors=True)  # Its lease names this process, which lives on.
        whole = Store(str(store))
        assert len(ids_in(store)) in (11, 12) and len(whole.versions.all(whole.releases.log())) == 2
        take_down(store, ids=[_ID])
        assert holders(store, old_traces) == [] and len(list(store.glob("versions/*"))) == 2
        assert len(ids_in(store)) == 11 and switching.rollback(Store(str(store), writable=True)).counts.indexed == 8
    assert moment > 20


def test_a_version_that_it_did_not_reach_cannot_go_live_until_it_has(old):
    content = hashlib.sha256((_FIXTURE / _ID).read_bytes()).digest()[:16]
    Store(str(old), writable=True).takedowns.add(content, [])
    (old / "takedowns" / f"{content.hex()}.json").unlink()
    assert "holds a photo that was taken down" in command("rollback", old, status=1).err
    assert len(list(old.glob("takedowns/*"))) == 2
    command("forget", old)
    command("rollback", old)
    assert len(ids_in(old)) == 8


def test_a_name_that_means_nothing_takes_nothing_down(old):
    before = files_in(old)
    for wrong in ("--id", "nothing"), ("--uri", "https://cdn.example/x.jpg"), ("--image", old / "x.jpg"):
        assert "x.jpg" in (err := command("forget", old, "--id", _ID, *wrong, status=2).err) or "'nothing'" in err
    assert "Name a photo" in command("forget", old, status=2).err
    everything = [part for name in ids_in(old) for part in ("--id", name)]
    assert "no item" in command("forget", old, *everything, status=2).err
    assert {name: data for name, data in files_in(old).items() if not name.startswith("history/")} == before
    assert "Nothing in the store has the bytes" in command("forget", old, "--image", __file__).err


def test_a_damaged_version_is_deleted_unless_it_is_live(old, old_traces):
    earlier, live = sorted(old.glob("versions/*"))
    sound = (live / "index.faiss").read_bytes()
    damage(live / "index.faiss", "flip")
    table = (earlier / "items.parquet").read_bytes()
    (earlier / "items.parquet").write_bytes(table[:4] + bytes(len(table) - 12) + table[-8:])
    assert "is damaged, so the photo can't be taken out" in command("forget", old, "--id", _ID, status=1).err
    assert not earlier.exists()
    (live / "index.faiss").write_bytes(sound)
    command("forget", old, "--id", _ID)
    assert listed(old) == [("live", 11)] and holders(old, old_traces) == []


@pytest.mark.parametrize(
    ("during", "options"),
    [
        ((parts.Parts, "_write"), ()),
        ((indexing, "merge_index"), ()),
        ((versions.Versions, "write_manifest"), ("--stage",)),
        ((switching, "publish"), ()),
    ],
    ids=["embedding", "indexing", "staging", "publishing"],
)
def test_a_run_in_flight_does_not_publish_it(tmp_path, tiny_model, prefect, monkeypatch, during, options):
    shop = Shop(shutil.copytree(_FIXTURE, tmp_path / "shop"), str(tmp_path / "shop/store"), tiny_model)
    new_name, _ = shop.add(2)
    call, summaries = getattr(*during), []

    def overtaken(*arguments):
        is_own_manifest = during[1] != "write_manifest" or arguments[1].counts.indexed == 14
        if not summaries and is_own_manifest:
            summaries.append(None)
            summaries.append(take_down(shop.store, ids=[_ID], images=[str(shop.folder / new_name)]))
        return call(*arguments)

    monkeypatch.setattr(*during, overtaken)
    run = shop.reindex(*options)

    assert summaries[1].running_jobs == 1
    assert (run["status"], run["indexed"]) == ("staged" if options else "published", 12)
    assert holders(shop.store, [_ID.encode(), new_name.encode()]) == []


def test_no_model_learns_from_it_and_those_that_did_are_named(shop, monkeypatch):
    def seen(model):
        return pq.read_table(f"{shop.store}/models/{model}/trained_on.parquet")["hash"].to_pylist()

    how = ("--queries", shop.queries, "--steps", 2, "--max-scenes", 0)
    model = shop.run("finetune", *how, "--train", "head")["model"]
    photos = {hashlib.sha256(path.read_bytes()).digest()[:16]: path for path in shop.folder.glob("images/*/*")}
    first, second = seen(model)[:2]
    said = command("forget", shop.store, "--uri", photos[first], "--json").json
    assert [each["fingerprint"] for each in said["models"]] == [model]

    def finetune(*arguments, call=trainer.finetune, **keywords):
        result = call(*arguments, **keywords)
        take_down(shop.store, images=[str(photos[second])])
        return result

    monkeypatch.setattr(trainer, "finetune", finetune)
    tuned = shop.run("finetune", *how, "--train", "blocks")["model"]
    assert len(seen(tuned)) > 40 and {first, second}.isdisjoint(seen(tuned))
    assert len(list(Path(shop.store).glob("models/*/trained_on.parquet"))) == 2


def test_supplied_vectors_leave_their_index_and_the_next_night_encodes_none(tmp_path, prefect):
    vectors, store, table = clustered(1200), tmp_path / "store", tmp_path / "vectors.parquet"
    columns = {"id": [f"sku{at}" for at in range(1200)], "uri": [f"photos/{at}.jpg" for at in range(1200)]}
    pq.write_table(pa.table(columns | {"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)}), table)
    command("reindex", table, "--store", store, "--index", "fastscan")
    traces = [vectors[5].tobytes(), vectors[9].tobytes(), b"photos/5.jpg", b"photos/9.jpg"]
    assert "Give --id or --uri" in command("forget", store, "--image", table, status=2).err

    command("forget", store, "--id", "sku5", "--uri", "photos/9.jpg")

    found = lookalike.open(store).search(vector=vectors[4:11], k=1)
    assert [hits[0].id == f"sku{at}" for at, hits in enumerate(found, 4)] == [
        True,
        False,
        True,
        True,
        True,
        False,
        True,
    ]
    assert holders(store, traces) == []
    night = command("reindex", table, "--store", store, "--index", "fastscan", "--json").json
    version = lookalike.open(store)
    assert (night["status"], night["embedded"], version.manifest.index.encoded) == ("published", 0, 0)
    rejected = pq.read_table(version.folder / "rejected.parquet").to_pylist()
    assert rejected == [{"id": name, "uri": None, "reason": "taken down", "label": None} for name in ("sku5", "sku9")]
    assert holders(store, traces) == []


def test_no_inventory_names_it(tmp_path, tiny_model, prefect):
    store, tars = tmp_path / "store", tmp_path / "tars"
    storage.write_bytes(join(str(tars), "0.tar"), img2dataset_tar({f"{at}.png": picture(at) for at in range(12)}))
    night = ("reindex", tars, "--store", store, "--model", tiny_model, "--json")
    command(*night)
    traces = [b"cdn.example/7.png", b"000000007.jpg"]
    assert any(name.startswith("inventories/") for name in holders(store, traces))
    command("forget", store, "--id", "https://cdn.example/7.png")
    assert holders(store, traces) == []
    assert command(*night).json["indexed"] == 11 and holders(store, traces) == []


def test_an_address_stays_out_once_its_server_has_dropped_it_and_an_earlier_photo_is_pointed_out(shop, serve):
    url = serve(shop.folder)
    rows = shop.rows()[::5]
    shop.write([row | {"id": f"sku{at}", "uri": f"{url}/{row['uri']}"} for at, row in enumerate(rows)])
    first = shop.reindex("--allow", url)["version"]
    (shop.folder / rows[0]["uri"]).write_bytes(picture(1))
    os.utime(shop.folder / rows[0]["uri"], (2e9, 2e9))
    shop.reindex("--allow", url)

    for _ in range(2):
        assert f"add --version {first}" in command("forget", shop.store, "--id", "sku0").err
        assert listed(shop.store) == [("live", 11), ("superseded", 12)]
    command("forget", shop.store, "--id", "sku0", "--version", first)
    (shop.folder / rows[0]["uri"]).unlink()
    shop.reindex("--allow", url)
    assert shop.rejected() == {"sku0": "taken down"} and holders(shop.store, [rows[0]["uri"].encode()]) == []


def test_a_photo_that_only_a_list_of_changes_still_names_is_found_by_its_id(shop):
    rows = [row | {"id": f"sku{at}"} for at, row in enumerate(shop.rows()[::5])]
    shop.write(rows)
    shop.reindex()
    shop.write(rows[1:])
    shop.reindex()
    for _ in range(2):
        command("prune", shop.store, "--keep", 1, "--grace-days", 0, "--unused-days", 0)
    address = [rows[0]["uri"].encode()]
    assert [Path(name).name for name in holders(shop.store, address)] == ["changes.parquet"]
    command("forget", shop.store, "--id", "sku0")
    assert holders(shop.store, address) == [] and len(ids_in(shop.store)) == 11
