"""The rows of studio.py through the trainer alone, for a GPU machine that has no Prefect.

    python benchmarks/studio_bare.py DATA MODEL_FOLDER ROW [--seeds 0,1,2] [--queries val.csv] [--no-augment]

Prints a JSON line for each seed. Every catalogue image is trained on, and none is kept for validation.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
from studio import Case, Table, make_case, read

from lookalike.embedding.options import EmbedOptions
from lookalike.model.encoder import Encoder
from lookalike.model.packaging import package_model
from lookalike.model.sources import resolve_model
from lookalike.settings.training import TrainingSettings
from lookalike.training.examples import PHOTO_SCHEMA, Examples
from lookalike.training.recipe import SCENES_OF_A_PRODUCT
from lookalike.training.splitting import FEW_IMAGES
from lookalike.training.trainer import finetune


def as_photos(rows: Table) -> pa.Table:
    return pa.table([[row["uri"] for row in rows], [row.get("label") for row in rows]], schema=PHOTO_SCHEMA)


def examples_of(case: Case) -> Examples:
    products = [row.get("label", row["uri"]) for row in case.trained]
    sizes = Counter(products)
    table = as_photos(case.trained).append_column("validation", [[False] * len(products)])
    table = table.append_column("scenes", [[sizes[product] < FEW_IMAGES for product in products]])
    return Examples(table, None, np.empty(0, "S16"), 0, SCENES_OF_A_PRODUCT, as_photos(case.photos or []))


def recall(model: Path, catalogue: Table, queries: Table, device: str) -> float:
    encoder = Encoder(model, device)
    listed, asked = (encoder.images([Path(row["uri"]).read_bytes() for row in rows]) for rows in (catalogue, queries))
    best = (asked @ listed.T).argmax(axis=1)
    return float(np.mean([catalogue[at]["label"] == query["label"] for at, query in zip(best, queries, strict=True)]))


def measure(options: argparse.Namespace, seed: int, folder: Path) -> dict:
    case, model = make_case(options.row, options.data, seed, folder), folder / "base"
    package_model(resolve_model(options.model, None, folder), model)
    found = {"row": options.row, "seed": seed}
    if case.trained:
        settings = TrainingSettings(device=options.device, seed=seed, augment=options.augment)
        places = {"checkpoints": str(folder / "checkpoints"), "scratch": folder, "dest": folder / "tuned"}
        started = time.perf_counter()
        recipe = finetune(model, examples_of(case), settings, EmbedOptions(options.device), **places).recipe
        found |= {"inputs": recipe.inputs, "steps": recipe.steps, "seconds": round(time.perf_counter() - started, 1)}
        model = places["dest"]
    judged = case.catalogue[1::2] if options.row == "half" else case.catalogue
    labels = {row["label"] for row in judged}
    for name in options.queries.split(","):
        queries = [row for row in read(options.data / name) if row["label"] in labels]
        found[name] = round(recall(model, case.catalogue, queries, options.device), 4)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("model")
    parser.add_argument("row")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--queries", default="test.csv", help="one or more, with commas between")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--augment", action=argparse.BooleanOptionalAction)
    options = parser.parse_args()
    for seed in map(int, options.seeds.split(",")):
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(options, seed, Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
