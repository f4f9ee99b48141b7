"""The cheapest search settings that reach the recall target, saved inside the files."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import faiss
import numpy as np
from numpy.typing import NDArray

from lookalike.index.arrays import load_arrays
from lookalike.index.choice import Choice, recall_target
from lookalike.index.graph import copy_with_dead_ends
from lookalike.index.layout import INTERNALS_CHANGED, map_index, save_search_settings
from lookalike.index.plan import Build
from lookalike.index.reader import GATED_K, IndexReader
from lookalike.index.state import KEYS_FILE, SIZES_FILE, TRUTH_FILE, Condition, History, seal
from lookalike.index.truth import MOST_COPIES, Truth
from lookalike.progress import log
from lookalike.records.index import IndexInfo, Trial

Search = dict[str, int]

_K_FACTORS = 4, 1000  # FAISS refuses to read a file with more.
_EF_SEARCH = 12, 4096
_FIRST_GUESS = {
    "ivf": {"nprobe": 8},
    "ivfpq": {"nprobe": 8, "k_factor": 8},
    "fastscan": {"nprobe": 8, "k_factor": 4},
    "hnsw": {"efSearch": 24},
}
_FAST_SCAN_GAIN = 8
"""How many bytes of 4-bit codes are scanned in the time of one byte of 8-bit ones."""
_FEWEST_STRANGERS = 50
_VECTORS_PER_STRANGER = 10
_TIMED_QUERIES = 20
_TIMING_S = 0.2


def tune(build: Build, dest: Path, state: Path) -> IndexInfo:
    """Finish the files in `dest` and describe them. `choice.needs_rebuild` says whether to try again."""
    choice, settings = build.choice, build.settings
    info = IndexInfo(
        kind="ivfpq" if choice.kind == "fastscan" else choice.kind,
        factory=choice.factory,
        why=choice.why,
        count=choice.count,
        dim=choice.dim,
        files=build.files,
        search={},
        trials=[],
        file_bytes=sum((dest / file.name).stat().st_size for file in build.files),
        resident_bytes=choice.resident_bytes(settings.memory),
        query_ms=0,
        faiss_version=faiss.__version__,
        encoded=sum(shard.new for shard in build.shards),
        target=recall_target(settings),
        seed=settings.seed,
        copies=build.copies,
    )
    truth, keys = _load(state, held_out=False)
    if choice.kind != "flat":
        with _proving_ground(dest, info, truth, keys) as (folder, queries):
            tuner = _Tuner(folder, info, choice, queries, keys)
            best = tuner.best(build.reusable.previous.info.search if build.reusable else None)
        _save(dest, info, best.search)
        info = replace(info, search=best.search, recall=best.recall, trials=tuner.trials)
    timed = truth.vectors[:_TIMED_QUERIES].astype(np.float32)
    info = replace(info, query_ms=round(sum(_query_ms(dest / file.name, timed) for file in info.files), 4))
    seal(dest, state, info, _history(build, state, info))
    return info


def held_out_recall(reader: IndexReader, state: Path) -> float:
    """Recall@10 against exact search, for queries that took no part in tuning."""
    truth, keys = _load(state, held_out=True)
    return truth.recall(reader, keys)


def _load(state: Path, *, held_out: bool) -> tuple[Truth, NDArray[np.uint64]]:
    return Truth.load(str(state / TRUTH_FILE)).side(held_out=held_out), load_arrays(str(state / KEYS_FILE))["keys"]


def _save(folder: Path, info: IndexInfo, search: Search) -> None:
    for file in info.files:
        save_search_settings(folder / file.name, search)


@contextmanager
def _proving_ground(
    dest: Path, info: IndexInfo, truth: Truth, keys: NDArray[np.uint64]
) -> Iterator[tuple[Path, Truth]]:
    """The files and the queries to tune with.

    A query that is in a graph has links straight to its neighbours, which a shopper's photo lacks. So a graph is
    tuned on a copy in which the queries are dead ends, few enough to leave it navigable.
    """
    strangers = (info.count - info.copies) // _VECTORS_PER_STRANGER
    if info.kind != "hnsw" or strangers < _FEWEST_STRANGERS:
        yield dest, truth
        return
    truth = truth[np.arange(len(truth)) < strangers]
    chosen = truth[truth.own_rows <= MOST_COPIES].keys
    with tempfile.TemporaryDirectory(dir=dest.parent) as scratch:
        folder = Path(scratch)
        try:
            for file in info.files:
                own = keys[file.first_row : file.first_row + file.rows]
                copy_with_dead_ends(dest / file.name, folder / file.name, np.flatnonzero(np.isin(own, chosen)), own)
        except INTERNALS_CHANGED as error:
            message = "FAISS %s hides its graph (%r), so new photos may get a little less recall than was measured."
            log.warning(message, faiss.__version__, error)
            folder = dest
        yield folder, truth


class _Tuner:
    """Tries settings on the files themselves, as a consumer would load them."""

    def __init__(self, dest: Path, info: IndexInfo, choice: Choice, truth: Truth, keys: NDArray[np.uint64]) -> None:
        self._dest, self._info, self._choice, self._truth, self._keys = dest, info, choice, truth, keys
        self._reader = IndexReader(dest, info, transient=True)
        self.trials: list[Trial] = []

    def best(self, before: Search | None) -> Trial:
        """The cheapest trial that is good enough, starting from the previous version's settings if there are any."""
        start = before or _FIRST_GUESS[self._choice.kind]
        # All settings move together at first, since any one of them may be what holds recall back.
        if (search := self._lowest(start, *start)) and "k_factor" in search:
            for name in start:
                search = self._lowest(search, name) or search
            if not before:
                self._balance(search)
        # Where nothing reaches the target, settings that cost far more for the last few hits aren't worth it.
        enough = self._info.target if self._highest().recall >= self._info.target else self._highest().recall - 0.001
        return min((trial for trial in self.trials if trial.recall >= enough), key=lambda t: self._cost(t.search))

    def _balance(self, best: Search) -> None:
        """Trade lists against candidates to re-rank, for as long as that makes the search cheaper."""
        for name, other in ("nprobe", "k_factor"), ("k_factor", "nprobe"):
            while True:
                more = [value for value in self._ladder(name) if value >= 1.5 * best[name]]
                rival = self._lowest(best | {name: more[0]}, other) if more else None
                if rival is None or self._cost(rival) >= self._cost(best):
                    break
                best = rival

    def _lowest(self, search: Search, *names: str) -> Search | None:
        """`search` with `names` as low as reaches the target; None if raising them stops helping first."""
        ladders = {name: self._ladder(name) for name in names}
        places = {name: int(np.searchsorted(ladder, search[name])) for name, ladder in ladders.items()}
        start = max(places.values())
        steps = start + max(1, *(len(ladders[name]) - places[name] for name in names))

        def at(step: int) -> Search:
            return search | {n: int(np.take(ladders[n], places[n] + step - start, mode="clip")) for n in names}

        step = _first_step(lambda step: self._recall(at(step)), start, steps, self._info.target)
        return None if step is None else at(step)

    def _ladder(self, name: str) -> list[int]:
        """The values to choose from: three to each doubling."""
        low, high = {"nprobe": (1, self._choice.lists), "k_factor": _K_FACTORS, "efSearch": _EF_SEARCH}[name]
        return sorted({min(high, round(low * 2 ** (step / 3))) for step in range(3 * high.bit_length())})

    def _recall(self, search: Search) -> float:
        if known := [trial for trial in self.trials if trial.search == search]:
            return known[0].recall
        _save(self._dest, self._info, search)
        started = time.perf_counter()
        recall = self._truth.recall(self._reader, self._keys)
        self.trials.append(Trial(search, recall, round(1000 * (time.perf_counter() - started) / len(self._truth), 4)))
        return recall

    def _highest(self) -> Trial:
        return max(self.trials, key=lambda trial: trial.recall)

    def _cost(self, search: Search) -> float:
        """Work per query, in code bytes scanned. Counted, not timed, so that a busy machine tunes the same."""
        if "k_factor" not in search:
            return sum(search.values())
        choice = self._choice
        scanned = search["nprobe"] * choice.count / choice.lists * choice.pq_bytes
        scanned /= _FAST_SCAN_GAIN if choice.kind == "fastscan" else 1
        return scanned + search["k_factor"] * GATED_K * len(self._info.files) * (choice.dim + 256)


def _first_step(recall: Callable[[int], float], start: int, steps: int, target: float) -> int | None:
    """The first step at which a rising `recall` reaches `target`: gallop from `start`, then bisect."""
    low, high, stride = start, start, 1
    while recall(high) < target:
        stalled = stride > 4 and recall(high) - recall(low) < min(0.001, (target - recall(high)) / 4)
        if stalled or high == steps - 1:
            return None
        low, high, stride = high, min(high + min(stride, 4), steps - 1), 2 * stride
    while low >= 0 and recall(low) >= target:
        low, high, stride = max(low - stride, -1), low, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if recall(middle) >= target else (middle, high)
    return high


def _query_ms(path: Path, queries: NDArray[np.float32]) -> float:
    """The median time for one query alone, with its pages in memory."""
    index = map_index(path)
    times = []
    deadline = time.perf_counter() + _TIMING_S
    for query in queries[:, None]:
        index.search(query, GATED_K - 1)
        started = time.perf_counter()
        index.search(query, GATED_K - 1)
        times.append(time.perf_counter() - started)
        if time.perf_counter() > deadline:
            break
    return 1000 * float(np.median(times))


def _history(build: Build, state: Path, info: IndexInfo) -> History:
    sizes = load_arrays(str(state / SIZES_FILE))["sizes"]
    imbalance = float(len(sizes) * np.square(sizes / info.count).sum())
    latest = Condition(info.count, imbalance, info.search.get("nprobe", 0))
    if build.reusable is None:
        return History(latest, latest, 0)
    return History(build.reusable.history.trained, latest, build.reusable.history.added + info.encoded)
