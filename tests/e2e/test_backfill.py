import os
from datetime import UTC, datetime
from pathlib import Path

from tests.support.models import make_tiny_model
from tests.support.runs import spawn


def test_each_slice_continues_where_the_last_stopped(shop):
    runs = [shop.run("backfill", "--max-images", 25) for _ in range(4)]
    assert [(run["embedded"], run["remaining"]) for run in runs] == [(25, 35), (25, 10), (10, 0), (0, 0)]
    assert not Path(shop.store, "releases").exists()
    assert shop.reindex()["embedded"] == 0


def test_a_prefix_and_dates_choose_the_images(shop):
    rows = shop.rows()
    for row in rows[:4] + rows[-3:]:
        os.utime(shop.folder / row["uri"], (0, datetime(2020, 6, 1, tzinfo=UTC).timestamp()))
    first_label = str(Path(rows[0]["uri"]).parent) + "/"
    assert shop.run("backfill", "--until", "2020-06-01")["embedded"] == 0
    assert (
        shop.run("backfill", "--since", "2020-06-01", "--until", "2021-01-01", "--prefix", first_label)["embedded"] == 4
    )
    assert shop.run("backfill", "--prefix", first_label)["embedded"] == 6
    assert shop.run("backfill", "--since", "2021-01-01")["embedded"] == 47


def test_running_out_of_minutes_keeps_the_work_and_reports_the_rest(shop):
    run = shop.run("backfill", "--max-minutes", 1e-6)
    assert 0 < run["embedded"] < 60
    assert run["remaining"] == 60 - run["embedded"] == shop.run("backfill")["embedded"]


def test_a_backfill_with_another_model_runs_beside_a_nightly_and_serves_the_rollout(shop, tmp_path):
    live = shop.first_night()["model"]
    shop.add(5)
    other = make_tiny_model(tmp_path / "other", seed=2)
    beside = spawn("backfill", shop.catalogue, "--store", shop.store, "--model", other)
    assert shop.reindex()["model"] == live
    assert "Embedded 65 photos" in beside.communicate()[0]
    assert shop.run("rollout", "--model", other, "--accept", "rollout")["embedded"] == 0
