import subprocess
import sys

import numpy as np
import pytest

from lookalike.devices import resolve_device
from lookalike.index import exact, vectors
from lookalike.index.clustering import cluster
from lookalike.index.keys import SortedKeys
from tests.support.indexes import clustered

# Without a GPU, torch takes `cpu:0` for the CPU, and the index takes any name but `cpu` for a GPU.
DEVICE = f"{resolve_device('auto')}:0"


@pytest.mark.parametrize(("count", "k"), [(1000, 1), (1000, 7), (3, 5)])
@pytest.mark.parametrize("way", ["faiss", "torch", "streaming"])
def test_neighbours_match_numpy(way, count, k, monkeypatch):
    monkeypatch.setattr(exact, "_GPU_SCORES", 9000)
    monkeypatch.setattr(vectors, "_CHUNK_ROWS", 128)
    base, queries = clustered(count), clustered(50, seed=1).astype(np.float32)
    scores, rows = {
        "faiss": lambda: exact.nearest(queries, base, k),
        "torch": lambda: exact.nearest_by_torch(queries, base, k, DEVICE),
        "streaming": lambda: exact.exact_search(queries, vectors.ArrayVectors(base), k),
    }[way]()
    products = queries @ base.astype(np.float32).T
    assert np.array_equal(rows[:, :count], np.argsort(-products)[:, :k])
    assert np.allclose(scores[:, :count], -np.sort(-products)[:, :k], atol=1e-5)
    assert (rows[:, count:] == -1).all() and np.isneginf(scores[:, count:]).all()


def test_two_level_assignment_is_nearly_exact_and_even():
    points = np.random.default_rng(0).permutation(clustered(24_000))
    clustering = cluster(points[:20_000], 512, "cpu", 4096)
    fresh = points[20_000:].astype(np.float32)
    lists, products = clustering.assign(fresh, "cpu"), fresh @ clustering.centroids.T
    assert len(clustering.centroids) == 512 and clustering.probes < len(clustering.centres) / 8
    assert (lists == products.argmax(1)).mean() > 0.85
    assert 512 * np.square(np.bincount(lists) / len(lists)).sum() < 1.5


def test_k_means_on_a_device_finds_the_centroids_that_the_host_does(monkeypatch):
    monkeypatch.setattr("lookalike.index.device_points._ROWS_AT_ONCE", 300)
    points = np.random.default_rng(0).permutation(clustered(1000))
    points[1:4] = points[0]  # These centroids start out the same, so three are empty and have to restart.
    on_host, on_device = (cluster(points, 20, device, 4096).centroids for device in ("cpu", DEVICE))
    assert len(np.unique(on_device, axis=0)) == 20
    assert np.allclose(on_device, on_host, atol=1e-4)


def test_k_means_on_a_device_leaves_the_host_no_means_and_fits_as_well(monkeypatch):
    points = np.random.default_rng(0).permutation(clustered(6000))
    sample, fresh = points[:5000], points[5000:].astype(np.float32)
    on_host = cluster(sample, 300, "cpu", 4096)
    monkeypatch.delattr("lookalike.index.clustering._means")
    on_device = cluster(sample, 300, DEVICE, 4096)
    products = fresh @ on_device.centroids.T
    assert products.max(1).mean() > (fresh @ on_host.centroids.T).max(1).mean() - 0.005
    assert np.allclose(products[np.arange(1000), on_device.assign(fresh, DEVICE)], products.max(1), atol=1e-6)
    assert (on_device.assign(fresh, "cpu") == products.argmax(1)).mean() > 0.8, "a worker without a GPU can use it"


def test_each_old_row_is_given_out_once():
    old, new = np.array([7, 5, 7, 9, 2], np.uint64), np.array([7, 7, 7, 2, 10, 5, 0], np.uint64)
    sources = SortedKeys(new).rows_in(SortedKeys(old))
    assert sorted(sources[:3]) == [-1, 0, 2]
    assert sources[3:].tolist() == [4, -1, 1, -1]


def test_building_on_a_cpu_loads_no_torch():
    code = "import sys, lookalike.index.build; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
