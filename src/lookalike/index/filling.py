"""The step that fans out: one read of a shard's vectors gives their codes and their part of the ground truth."""

import threading

import numpy as np

from lookalike.index.arrays import Arrays
from lookalike.index.exact import best_of, extend, nothing, resolve_device, widen
from lookalike.index.plan import Build, Shard, chunk_rows
from lookalike.index.quantizer import Quantizer
from lookalike.index.state import QUANTIZER_FILE, TRUTH_FILE
from lookalike.index.truth import DEPTH, Truth
from lookalike.index.vectors import gather, slices

# FAISS uses every core, so the fills of one process take turns to compute and overlap only their reads and writes.
_computing = threading.Lock()


def fill(build: Build, shard: Shard) -> None:
    """Write the shard's file. Any process on any machine may do this, any number of times."""
    device = resolve_device(build.settings.device)
    quantizer = Quantizer.load(build.location(QUANTIZER_FILE))
    truth = Truth.load(build.location(TRUTH_FILE))
    unsearched = np.isneginf(truth.needed)
    queries = widen(truth.vectors)

    is_new = build.sources(shard) < 0
    rows = np.arange(shard.start, shard.stop) if unsearched.any() else shard.start + np.flatnonzero(is_new)
    vectors = gather(build.vectors, rows)
    found, found_in_old = nothing(len(queries), DEPTH), nothing(int(unsearched.sum()), DEPTH)
    codes: Arrays = {}
    done = 0
    with _computing:
        for part in slices(len(rows), chunk_rows(build.settings, build.choice.dim)):
            chunk, chunk_ids, new = widen(vectors[part]), rows[part], is_new[rows[part] - shard.start]
            if not new.all():
                found_in_old = extend(found_in_old, queries[unsearched], chunk_ids[~new], chunk[~new], device)
                chunk, chunk_ids = chunk[new], chunk_ids[new]
            if len(chunk):
                found = extend(found, queries, chunk_ids, chunk, device)
                for name, values in quantizer.encode(chunk, device).items():
                    if name not in codes:
                        codes[name] = np.empty((shard.new, *values.shape[1:]), values.dtype)
                    codes[name][done : done + len(chunk)] = values
                done += len(chunk)
    del vectors

    scores, neighbours = found
    scores[unsearched], neighbours[unsearched] = best_of((scores[unsearched], neighbours[unsearched]), found_in_old)
    build.save_shard(shard, {"rows": rows[is_new[rows - shard.start]], "scores": scores, "found": neighbours, **codes})
