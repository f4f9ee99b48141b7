import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from lookalike.index.exact import nearest
from lookalike.index.vectors import unit
from lookalike.quality.evaluation import WorstLabel, evaluate
from lookalike.quality.labels import Side


def classes(labels):
    return {"label": pa.chunked_array([labels.astype(str)]), "category": pa.chunked_array([(labels // 5).astype(str)])}


def score(gallery, gallery_labels, queries, query_labels, first_key):
    keys = np.arange(len(gallery), dtype=np.uint64)
    side = Side(lambda asked, k: nearest(asked, gallery, k), keys, classes(gallery_labels), queries)
    return evaluate([side], np.arange(len(queries), dtype=np.uint64) + first_key, classes(query_labels), None)[0]


@pytest.fixture
def calculator(monkeypatch):
    # Given the chance, it imports this module, which replaces FAISS's methods for the whole process.
    monkeypatch.setitem(sys.modules, "faiss.contrib.torch_utils", None)
    from pytorch_metric_learning.distances import CosineSimilarity
    from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN

    names = ("precision_at_1", "mean_average_precision_at_r")
    return AccuracyCalculator(
        names, k="max_bin_count", device=torch.device("cpu"), knn_func=CustomKNN(CosineSimilarity())
    )


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_metrics_agree_with_pytorch_metric_learning(calculator, leave_one_out):
    random = np.random.default_rng(0)
    labels = random.integers(0, 30, 2400)
    labels[0] = 99  # A query with no possible match.
    vectors = unit((random.normal(size=(100, 16))[labels] + random.normal(size=(2400, 16))).astype(np.float32))
    asked, held = slice(1200), slice(1200) if leave_one_out else slice(1200, None)
    ours = score(vectors[held], labels[held], vectors[asked], labels[asked], 0 if leave_one_out else 10_000)
    for level, codes in (("label", labels), ("category", labels // 5)):
        theirs = calculator.get_accuracy(vectors[asked], codes[asked], vectors[held], codes[held], leave_one_out)
        assert ours.metrics[level]["precision@1"] == pytest.approx(theirs["precision_at_1"], abs=1e-4)
        assert ours.metrics[level]["recall@1"] == pytest.approx(theirs["precision_at_1"], abs=1e-4)
        assert ours.metrics[level]["map@r"] == pytest.approx(theirs["mean_average_precision_at_r"], abs=1e-4)
        assert ours.used[level] == 1199
        assert all(low < ours.metrics[level][name] < high for name, (low, high) in ours.intervals[level].items())


def test_the_worst_labels_come_first_with_what_they_are_mistaken_for():
    gallery = np.eye(4, dtype=np.float32)
    labels = np.array([0] * 5 + [1] * 10 + [2])
    result = score(gallery, np.arange(4), gallery[[0] * 5 + [1] + [3] * 7 + [0] * 2 + [1]], labels, 100)
    assert result.worst_labels == [WorstLabel("1", 10, 0.1, "3"), WorstLabel("2", 1, 0.0, "1")]
    assert result.metrics["label"]["precision@5"] == 0.2
