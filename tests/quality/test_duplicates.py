import csv
import io

import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse.csgraph import connected_components

from lookalike.index.reader import IndexReader
from lookalike.index.vectors import unit
from lookalike.quality import duplicates
from tests.support.indexes import build_index, exact_reader


def find(folder, vectors, threshold, *, labels=None, index="flat", **options):
    vectors = unit(vectors).astype(np.float16)
    ids = [str(row) for row in range(len(vectors))]
    labels = pa.array(labels or [None] * len(ids), pa.string())
    items = pa.table({"id": ids, "uri": ids, "label": labels, "content_hash": [row.tobytes() for row in vectors]})
    exact = unit(vectors.astype(np.float32))
    # An index rounds its vectors, which moves pairs across the threshold. `None` is one that doesn't.
    reader = exact_reader(exact)
    if index:
        reader = build_index(folder, vectors, index=index).reader
    return duplicates.find_duplicates(reader, items, threshold, **options), reader


def groups_of(found):
    listed = found.table.group_by("group", use_threads=False).aggregate([("id", "list")])["id_list"].to_pylist()
    return [frozenset(map(int, ids)) for ids in listed]


@pytest.mark.parametrize("index", ["flat", "ivf", "hnsw"])
def test_groups_of_any_size_are_found_whole_and_largest_first(tmp_path, index):
    random = np.random.default_rng(0)
    sizes = [900, 400, 40, 3, 2] + [1] * 3000
    source = np.repeat(np.arange(len(sizes)), sizes)
    # The second group is of exact copies.
    noise = 0.02 * random.normal(size=(len(source), 48)) * (source != 1)[:, None]
    found, _ = find(tmp_path, random.normal(size=(len(sizes), 48))[source] + noise, 0.98, index=index)
    assert groups_of(found) == [frozenset(np.flatnonzero(source == group)) for group in range(5)]
    assert (found.groups, found.precision) == (5, None)


@pytest.mark.parametrize("neighbours", [(2,), (2, 8), (16, 256)])
def test_chains_give_the_groups_that_comparing_every_pair_gives(tmp_path, monkeypatch, neighbours):
    monkeypatch.setattr(duplicates, "_NEIGHBOURS", neighbours)
    monkeypatch.setattr(duplicates, "_PENDING_PAIRS", 10)
    found, reader = find(tmp_path, np.random.default_rng(0).normal(size=(700, 3)), 0.992, index=None)
    vectors = reader.reconstruct(np.arange(700))
    group = connected_components(vectors @ vectors.T >= 0.992)[1]
    expected = {frozenset(np.flatnonzero(group == each)) for each in np.flatnonzero(np.bincount(group) > 1)}
    assert set(groups_of(found)) == expected


@pytest.mark.parametrize("index", ["ivf", "fastscan"])
def test_pairs_that_only_just_count_are_found_in_fewer_lists(tmp_path, monkeypatch, index):
    search, probed = IndexReader.search, {}

    def watched(reader, queries, k, **options):
        probed[len(queries)] = options.get("lists")
        return search(reader, queries, k, **options)

    monkeypatch.setattr(IndexReader, "search", watched)
    random = np.random.default_rng(0)
    vectors, aside = unit(random.normal(size=(4000, 32))), random.normal(size=(500, 32))
    aside = unit(aside - np.vecdot(aside, vectors[:500])[:, None] * vectors[:500])
    vectors = np.vstack([vectors, vectors[:500] + 0.19 * aside])
    as_tuned, _ = find(tmp_path / "as-tuned", vectors, 0.98, index=index)
    assert probed[duplicates._BLOCK] == 0 and as_tuned.groups > 490  # 8-bit codes round a few under the threshold.
    monkeypatch.setattr(duplicates, "_TRIED_ROWS", 1000)
    found, reader = find(tmp_path / "fewer", vectors, 0.98, index=index)
    assert found.table == as_tuned.table
    assert 0 < probed[duplicates._BLOCK] < reader.probes / 2


def test_precision_counts_the_labelled_pairs_inside_groups(tmp_path):
    found, _ = find(tmp_path, np.eye(8)[[0, 0, 0, 0, 1, 1, 2]], 0.98, labels=["a", "a", "b", None, "c", "c", "c"])
    assert (found.labelled_pairs, found.precision) == (4, 0.5)
    assert found.table["score"].to_pylist() == [1] * 6


def test_across_products_a_product_s_own_copies_are_no_group(tmp_path):
    source = [0] * 40 + [1] * 41 + [2, 2, 3, 3, 4]
    labels = ["a"] * 40 + ["b"] * 40 + ["c", None, None, "d", "d", "a"]
    vectors = np.eye(8)[source] + 0.001 * np.random.default_rng(0).normal(size=(len(source), 8))
    found, _ = find(tmp_path, vectors, 0.98, labels=labels, across_products=True)
    assert groups_of(found) == [frozenset(range(40, 81)), frozenset({81, 82})]
    assert (found.groups, found.precision) == (2, None)


def test_no_duplicates_give_an_empty_table(tmp_path):
    found, _ = find(tmp_path, np.eye(8), 0.98)
    assert duplicates.to_csv(found.table) == b'"group","id","uri","label","score"\n'


def test_text_is_never_a_formula_in_csv():
    risky, plain = ["=1+1", "+A1", "-2", "@SUM(A1)", " =1", "\tx"], ['a,"b"\nc', "007", "x=1"]
    written = duplicates.to_csv(pa.table({"id": risky + plain, "score": [-0.5] * 9})).decode()
    rows = list(csv.reader(io.StringIO(written)))[1:]
    assert rows == [[text, "-0.5"] for text in [f"'{text}" for text in risky] + plain]
