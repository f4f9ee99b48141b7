"""Columns of over 2 GiB, as 34 million items with 64-byte categories have. Here one chunk is repeated to make them."""

import numpy as np
import pyarrow as pa
import pytest

from lookalike.index.exact import nearest
from lookalike.quality.duplicates import find_duplicates
from lookalike.quality.evaluation import evaluate
from lookalike.quality.labels import Side
from lookalike.store import item_table
from lookalike.store.item_table import take_rows, value_codes
from tests.support.indexes import exact_reader

COUNT = 2200


@pytest.fixture(scope="module")
def labels():
    return pa.chunked_array([["a", "b"], *[pa.array(["x" * 2**20])] * (COUNT - 4), ["c", "c"]])


@pytest.fixture(scope="module")
def vectors():
    vectors = np.eye(COUNT, dtype=np.float32)
    vectors[-1] = vectors[-2]
    return vectors


def test_rows_are_taken_from_over_2_gib_of_labels(labels, monkeypatch):
    monkeypatch.setattr(item_table, "_CHUNK_ROWS", 2)
    table = pa.table({"label": labels})
    assert take_rows(table, np.array([COUNT - 1, 0, 1, 0, COUNT - 2]))["label"].to_pylist() == list("cabac")
    assert take_rows(table, np.arange(0)) == table[:0]


def test_mistakes_are_named_among_over_2_gib_of_labels(labels, vectors):
    keys = np.arange(COUNT, dtype=np.uint64)
    side = Side(lambda asked, k: nearest(asked, vectors, k), keys, {"label": labels}, vectors[[1]])
    [result] = evaluate([side], keys[:1] + COUNT, {"label": pa.chunked_array([["a"]])}, None)
    assert [(worst.label, worst.mistaken_for) for worst in result.worst_labels] == [("a", "b")]


def test_duplicates_are_described_among_over_2_gib_of_labels(labels, vectors):
    ids = [str(row) for row in range(COUNT)]
    hashes = pa.array([name.zfill(16).encode() for name in ids], pa.binary(16))
    items = pa.table({"id": ids, "uri": ids, "label": labels, "content_hash": hashes})
    found = find_duplicates(exact_reader(vectors), items, 0.98)
    assert (found.table["label"].to_pylist(), found.precision) == (["c", "c"], 1)


@pytest.mark.parametrize("kind", [pa.string(), pa.int64(), pa.dictionary(pa.int32(), pa.string())])
def test_equal_values_share_a_code_across_chunks_and_nulls_do_not(kind):
    column = pa.chunked_array([["7", None], [], ["8", "7", None]], pa.string()).cast(kind)
    assert value_codes(column).tolist() == [0, 2, 1, 0, 3]
