"""The first step: decide what is carried over, learn what is not, draw the queries and cut the shards."""

import uuid
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lookalike.errors import UsageError
from lookalike.index.arrays import load_arrays, save_arrays
from lookalike.index.choice import choose
from lookalike.index.exact import resolve_device
from lookalike.index.keys import SortedKeys
from lookalike.index.plan import Build, IndexShard, Reusable, chunk_rows, piece_bytes
from lookalike.index.quantizer import Quantizer, sample_size
from lookalike.index.state import (
    KEYS_FILE,
    QUANTIZER_FILE,
    TRUTH_FILE,
    CannotCarryError,
    Previous,
    check_turnover,
    usable_history,
)
from lookalike.index.truth import QUERIES, Truth, is_held_out
from lookalike.index.vectors import Vectors, gather
from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.progress import log
from lookalike.records.index import IndexInfo
from lookalike.settings.index import IndexSettings

_STALE_SHARE = 0.02


def train(
    vectors: Vectors, settings: IndexSettings, work: str, previous: Previous | None, live: IndexInfo | None
) -> Build:
    """Prepare a build in `work`, a location that every worker can reach."""
    if not vectors.count:
        raise UsageError("Expected at least one vector to index, found none. Check the catalogue.")
    keys = vectors.keys()
    catalogue = SortedKeys(keys)
    copies = len(keys) - int(catalogue.is_first_copy.sum())
    choice = choose(vectors.count, vectors.dim, settings, live, copies)
    build = Build(vectors, settings, work, uuid.uuid4().hex, choice, copies, [], None)
    save_arrays(build.location(KEYS_FILE), {"keys": keys})
    if previous and choice.kind != "hnsw":  # FAISS can't take a row out of a graph.
        try:
            return _carry(build, previous, keys, catalogue)
        except CannotCarryError as reason:
            log.info("Building the index afresh: %s.", reason)
            build = replace(build, choice=replace(choice, why=f"{choice.why}; built afresh, as {reason}"))
    return _start_cold(build, keys, catalogue)


def _start_cold(build: Build, keys: NDArray[np.uint64], catalogue: SortedKeys) -> Build:
    settings, choice = build.settings, build.choice
    # Queries come from one end of the shuffle and the sample from the other, so later queries are untrained too.
    queries, sample = catalogue.ends(settings.seed, QUERIES, sample_size(choice, settings.memory))
    held_out = np.isin(sample, queries[is_held_out(keys[queries], settings.seed)])
    if len(sample) - held_out.sum() >= QUERIES:  # There are vectors to spare.
        sample = sample[~held_out]

    others = queries[~np.isin(queries, sample)]
    rows = np.concatenate([sample, others])
    found = gather(build.vectors, rows)
    order = np.argsort(rows)
    query_vectors = found[order[np.searchsorted(rows, queries, sorter=order)]]
    Truth.unsearched(keys[queries], query_vectors, settings.seed).save(build.location(TRUTH_FILE))
    device = resolve_device(settings.device)
    rows_at_once = chunk_rows(settings, choice.dim)
    Quantizer.train(choice, found[: len(sample)], device, rows_at_once).save(build.location(QUANTIZER_FILE))
    return _with_shards(build, catalogue, np.full(choice.count, -1, np.int8), read_all=True)


def _carry(build: Build, previous: Previous, keys: NDArray[np.uint64], catalogue: SortedKeys) -> Build:
    settings, choice = build.settings, build.choice
    history = usable_history(previous, choice, settings.seed)
    sources = catalogue.rows_in(SortedKeys(load_arrays(join(previous.state, KEYS_FILE))["keys"]))
    if choice.lists:
        check_turnover(history, int((sources < 0).sum()), choice.count)
        choice = replace(choice, lists=int(previous.info.factory.partition(",")[0].removeprefix("IVF")))
    storage.copy(join(previous.state, QUANTIZER_FILE), build.location(QUANTIZER_FILE))

    queries, _ = catalogue.ends(settings.seed, QUERIES, 0)
    truth = Truth.load(join(previous.state, TRUTH_FILE)).among(catalogue)
    truth = truth[np.isin(truth.keys, keys[queries]) & np.isfinite(truth.needed)]
    # A new query must meet every vector, which costs a pass over the store. So new queries wait until they
    # are the share of the sample that tuning keeps as its margin: the most that they could move the recall.
    due = queries[~np.isin(keys[queries], truth.keys)]
    refresh = len(due) > _STALE_SHARE * len(queries)
    if refresh:
        truth += Truth.unsearched(keys[due], gather(build.vectors, due), settings.seed)
    truth.save(build.location(TRUTH_FILE))

    build = replace(build, choice=choice, reusable=Reusable(previous, history))
    return _with_shards(build, catalogue, sources, read_all=refresh)


def _with_shards(build: Build, catalogue: SortedKeys, sources: NDArray, *, read_all: bool) -> Build:
    """Cut shards that cover every row, each within one file and with a bounded number of vectors to read."""
    new = sources < 0
    is_first_copy = np.empty(len(sources), bool)
    is_first_copy[catalogue.rows] = catalogue.is_first_copy
    most = max(256, piece_bytes(build.settings) // max(2 * build.choice.dim, build.choice.vector_bytes))
    shards = []
    for file in build.files:
        start, stop = file.first_row, file.first_row + file.rows
        cuts = np.arange(most, file.rows, most) if read_all else np.flatnonzero(new[start:stop])[most::most]
        for first, last in pairwise([start, *(cuts + start).tolist(), stop]):
            shards.append(IndexShard(build.training, first, last, int(new[first:last].sum())))
            build.save_rows(shards[-1], sources, is_first_copy)
    return replace(build, shards=shards)
