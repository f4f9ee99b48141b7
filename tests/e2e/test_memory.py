"""The gate holds a candidate to the best recent version, and lets ordinary change through."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.runs import command, refusing

PER_LABEL, DIM = 4, 32


@pytest.fixture
def night(prefect, tmp_path):
    def run(vectors, rows, *options, status=0):
        column = pa.FixedSizeListArray.from_arrays(vectors[rows].ravel(), DIM)
        table = {"id": rows.astype(str), "label": (rows // PER_LABEL).astype(str), "vector": column}
        pq.write_table(pa.table(table), tmp_path / "v.parquet")
        return command(
            "reindex", tmp_path / "v.parquet", "--store", tmp_path / "s", "--json", *options, status=status
        ).json

    return run


def products(count, noise):
    random = np.random.default_rng(0)
    centres = random.standard_normal((count // PER_LABEL, DIM)).repeat(PER_LABEL, axis=0)
    return (centres + noise * random.standard_normal((count, DIM))).astype(np.float32)


def test_a_slow_loss_of_items_is_refused_until_the_fall_is_accepted(night, tmp_path):
    vectors, counts = products(2000, 0.3), [int(2000 * 0.96**step) for step in range(7)]
    for count in counts[:3]:
        night(vectors, np.arange(count))
        command("prune", tmp_path / "s", "--keep", 1, "--grace-days", 0)

    run = night(vectors, np.arange(counts[3]), status=3)
    assert refusing(run) == ["coverage: Items against the largest recent version"]
    assert night(vectors, np.arange(counts[3]), "--recent-days", 0, "--stage")["status"] == "staged"

    command("promote", tmp_path / "s", run["version"], "--accept", "coverage.vanished")
    for count in counts[4:6]:
        night(vectors, np.arange(count))
    night(vectors, np.arange(counts[6]), status=3)


def test_a_slow_loss_of_recall_is_refused_until_the_fall_is_accepted(night):
    vectors, rows = products(2000, 0.3), np.arange(2000)

    def rotten(step):
        return np.vstack([np.random.default_rng(1).standard_normal((80 * step, DIM), np.float32), vectors[80 * step :]])

    for step in (0, 1):
        night(rotten(step), rows)
    assert "label-recall: Label recall@1 against the best recent version" in refusing(night(rotten(2), rows, status=3))
    night(rotten(2), rows, "--accept", "label-recall.drop")
    night(rotten(3), rows)
    night(rotten(4), rows, status=3)


def test_images_that_slowly_become_copies_are_refused(night):
    vectors, rows = products(2000, 0.3), np.arange(2000)
    for step, status in enumerate([0, 0, 3]):
        copied = vectors.copy()
        copied[1 : 480 * step : 4] = vectors[: 480 * step : 4]
        run = night(copied, rows, "--accept", "label-recall", status=status)
    assert "coverage: Photos against the largest recent version" in refusing(run)


def test_churn_and_growth_pass_although_they_cost_recall(night):
    vectors, recalls = products(12_000, 1.0), []
    for step in range(16):
        first, count = 28 * step, int(800 * 1.17**step)
        recalls.append(night(vectors, np.arange(first, first + count))["metrics"]["label"]["recall@1"])
    assert recalls[0] - recalls[-1] > 0.15


def test_a_fall_that_a_looser_limit_let_through_does_not_stop_the_next_night(night):
    vectors = products(2000, 0.3)
    night(vectors, np.arange(2000))
    night(vectors, np.arange(1400), "--max-vanished", 0.5, "--max-category-vanished", 1)
    assert night(vectors, np.arange(1396))["status"] == "published"


def test_a_staged_version_is_not_promoted_over_a_much_larger_one(night, tmp_path):
    vectors = products(2000, 0.3)
    staged = night(vectors, np.arange(1000), "--stage")["version"]
    night(vectors, np.arange(2000))
    assert "coverage.vanished" in command("promote", tmp_path / "s", staged, status=3).err


def test_a_few_queries_cannot_stand_in_for_many(shop):
    shop.first_night(with_queries=True)
    shop.queries.write_text("".join(shop.queries.read_text().splitlines(keepends=True)[:4]))
    shop.add(1)
    assert refusing(shop.reindex(status=3)) == ["label-recall: Queries that have a possible match"]
