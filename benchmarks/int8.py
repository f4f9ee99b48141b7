"""What int8 does to a model's vectors and recall. The studio photos are the catalogue, and shop photos the queries.

python benchmarks/int8.py GROCERY [--model NAME] [--queries train.csv] [--every 3] [--precision int8]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from studio import read

from lookalike.embedding.int8_trial import TRIAL_IMAGES, WAIT_IMAGES
from lookalike.embedding.options import EmbedOptions
from lookalike.embedding.pipeline import Embedder
from lookalike.model.head import apply_head, load_head
from lookalike.model.sources import resolve_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--queries", default="train.csv")
    parser.add_argument("--every", type=int, default=1, help="take one query in this many")
    parser.add_argument("--precision", choices=["auto", "int8"], default="auto")
    options = parser.parse_args()
    studio, queries = read(options.data / "studio.csv"), read(options.data / options.queries)[:: options.every]
    labels, count, vectors = np.array([row["label"] for row in studio + queries]), len(studio), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = resolve_model(options.model, None, Path(scratch)).folder
        for precision in options.precision, "fp32":
            with Embedder(folder, EmbedOptions("cpu", precision=precision)) as embedder:
                if precision == "auto":  # The trial's own images get floats, as do those that pass while int8 loads.
                    embedder.embed([row["uri"] for row in queries[: WAIT_IMAGES + 2 * TRIAL_IMAGES]])
                result = embedder.embed([row["uri"] for row in studio + queries])
            vectors[result.precision] = apply_head(load_head(folder), result.vectors)
            if "int8" not in vectors:
                sys.exit("int8 failed its trial, or was not tried.")

    cosines = np.vecdot(vectors["int8"], vectors["fp32"])
    print(f"{len(cosines)} images; cosine with fp32: mean {cosines.mean():.4f}, least {cosines.min():.4f}")
    # A search embeds its photo in floats, whatever made the catalogue's vectors.
    exact, rounded = (
        labels[(vectors["fp32"][count:] @ vectors[listed][:count].T).argmax(axis=1)] == labels[count:]
        for listed in ("fp32", "int8")
    )
    lost, won = np.sum(exact & ~rounded), np.sum(rounded & ~exact)
    print(f"recall@1 {exact.mean():.3f} in fp32 and {rounded.mean():.3f} in int8: {lost} queries lost, {won} won")


if __name__ == "__main__":
    main()
