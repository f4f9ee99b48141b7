"""Time the commands and the Python interface on a large catalogue of synthetic vectors, three to a product.

    python benchmarks/commands_large.py --count 1000000 [--near-copies 50000] [--folder FOLDER]

A command's time includes starting Python, and for a job Prefect's temporary server. A call's is the mean of 200, each
about another item.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from commands import EMPTY_FLOW, call, cli, show
from synthetic import World

import lookalike

DIM, CALLS = 384, 200


def item(number: int) -> str:
    return f"SKU-{number:09d}"


def product(number: int) -> str:
    return f"product-{number // 3}"


def write_catalogue(world: World, path: Path, changed: float, near_copies: int) -> None:
    kinds = {"id": pa.string(), "label": pa.string(), "category": pa.string(), "price": pa.float64()}
    schema = pa.schema(kinds | {"vector": pa.list_(pa.float16(), DIM)})
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as file:
        for ids, vectors in world.blocks(changed):
            is_copy = ids < near_copies
            noise = np.random.default_rng(0).normal(0, 0.002, (is_copy.sum(), DIM))
            vectors[is_copy] = world.queries(1) + noise
            names = [list(map(name, ids.tolist())) for name in (item, product, lambda n: f"aisle-{n // 3 % 200}")]
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIM)
            file.write_table(pa.table([*names, ids % 9973 / 100, column], schema=schema))


def time_commands(world: World, folder: Path, near_copies: int) -> None:
    store, catalogue, last = folder / "store", folder / "catalogue.parquet", world.count - 1
    reindex = ("reindex", catalogue, "--store", store, "--keep-columns", "price")
    write_catalogue(world, catalogue, 0, near_copies)
    show({"reindex, first run": cli(*reindex), "reindex, unchanged": cli(*reindex)})
    write_catalogue(world, catalogue, 0.01, near_copies)
    show(
        {
            "reindex --dry-run": cli(*reindex, "--dry-run"),
            "reindex, 1% changed": cli(*reindex),
            "status": cli("status", store),
            "versions": cli("versions", store),
            "explain": cli("explain", store, product(last)),
            "download": cli("download", store, folder / "copy"),
            "download, nothing new": cli("download", store, folder / "copy"),
            "search --id": cli("search", store, "--id", item(last)),
            "search --label --where": cli("search", store, "--label", product(last), "--where", "price<=50"),
            "export": cli("export", store, folder / "vectors.parquet"),
            "similar": cli("similar", store, "--output", folder / "similar.parquet"),
            "duplicates": cli("duplicates", store),
            "rollback": cli("rollback", store),
            "forget --id": cli("forget", store, "--id", item(0)),
            "prune": cli("prune", store, "--grace-days", 0),
        }
    )


def time_calls(world: World, folder: Path) -> None:
    index, vectors = lookalike.open(folder / "store"), world.queries(CALLS)
    numbers = np.random.default_rng(0).integers(1, world.count, CALLS).tolist()
    queries: dict[str, Callable[[int], dict]] = {
        "vector": lambda n: {"vector": vectors[n]},
        "id": lambda n: {"id": item(numbers[n])},
        "label": lambda n: {"label": product(numbers[n])},
        "vector, k=100": lambda n: {"vector": vectors[n], "k": 100},
        "vector, distinct label": lambda n: {"vector": vectors[n], "distinct": "label"},
        "vector, distinct category": lambda n: {"vector": vectors[n], "distinct": "category"},
        "vector, in one category": lambda n: {"vector": vectors[n], "where": {"category": f"aisle-{n}"}},
        "vector, under a price": lambda n: {"vector": vectors[n], "where": {"price": {"lte": 20 + n / 4}}},
        "id, but not itself": lambda n: {"id": item(numbers[n]), "where": {"id": {"ne": item(numbers[n])}}},
        "label, distinct category": lambda n: {"label": product(numbers[n]), "distinct": "category"},
    }
    for name, query in queries.items():
        for n in range(20):  # The first calls read and index columns.
            index.search(**query(n))
        started = time.perf_counter()
        for n in range(CALLS):
            index.search(**query(n))
        print(f"{f'search({name})':52} {1000 * (time.perf_counter() - started) / CALLS:9.3f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--near-copies", type=int, default=0, help="so many items look alike, as placeholders do")
    parser.add_argument("--folder", type=Path, help="keeps the store; with one there, only the calls are timed")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        world, folder = World(options.count, DIM), options.folder or Path(scratch)
        os.environ.pop("PREFECT_API_URL", None)
        os.environ.update(PREFECT_HOME=f"{scratch}/prefect", PREFECT_SERVER_ANALYTICS_ENABLED="false", DO_NOT_TRACK="1")
        if not (folder / "store").exists():
            folder.mkdir(parents=True, exist_ok=True)
            call(EMPTY_FLOW)  # Creates Prefect's database.
            time_commands(world, folder, options.near_copies)
        time_calls(world, folder)


if __name__ == "__main__":
    main()
