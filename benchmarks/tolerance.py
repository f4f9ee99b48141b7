"""Cosines of the fast path with the reference on a folder of images: as it is, and with each fault planted.

python -m benchmarks.tolerance IMAGES [--model FOLDER] [--count 300] [--precision int8]
"""

import argparse
import random
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import get_args

import numpy as np

from lookalike.embedding.options import EmbedOptions, Outcome
from lookalike.embedding.pipeline import Embedder
from lookalike.model.reference import LEAST_COSINE, Reference, wrong
from lookalike.model.sources import resolve_model
from lookalike.records.model import Precision
from tests.support.faults import IMAGE_FAULTS, planted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--precision", choices=get_args(Precision), default="auto")
    args = parser.parse_args()
    options = EmbedOptions("cpu", precision=args.precision)
    paths = sorted(path for path in args.images.absolute().rglob("*") if path.is_file())
    paths, true = random.Random(0).sample(paths, min(args.count, len(paths))), None
    with tempfile.TemporaryDirectory() as scratch:
        folder = resolve_model(args.model, None, Path(scratch)).folder
        for fault in (None, "forward", *IMAGE_FAULTS):
            with planted(fault) if fault else nullcontext(), Embedder(folder, options) as embedder:
                embedder.spot_checks.check = lambda job: None  # They would stop at the first planted fault.
                result = embedder.embed(list(map(str, paths)))
            rows = np.flatnonzero(result.outcomes == Outcome.EMBEDDED)
            if true is None:
                true = Reference(folder).images([paths[row].read_bytes() for row in rows])
            cosines = (result.vectors[rows] * true).sum(axis=1)
            print(
                f"{fault or 'sound':8} {len(rows)} images in {result.precision}: mean {cosines.mean():.4f}, "
                f"least {cosines.min():.4f}; wrong one by one {(cosines < LEAST_COSINE).sum()}, "
                f"as a sample {wrong(cosines).sum()}",
                flush=True,
            )


if __name__ == "__main__":
    main()
