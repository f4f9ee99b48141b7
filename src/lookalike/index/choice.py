"""From a vector count and the budgets to an index: pure arithmetic, with a reason that people can read."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from lookalike.records.index import IndexFile, IndexInfo, Kind
from lookalike.settings.index import IndexSettings

HNSW_LINKS = 32
FEWEST: dict[Kind, int] = {"flat": 0, "hnsw": 64, "ivf": 400, "ivfpq": 1000}

_FLAT_BYTES = 100 * 10**6  # One core scans this much in about 10 ms.
_FLAT_GRACE = 1.25
_SQ8_RECALL = 0.98
_MARGIN = 0.02
_FEWEST_PER_LIST = 16
_FILE_SHARE = 0.4  # Of `memory`. The rest is for the process, the keys and the codes on their way in.


@dataclass(frozen=True)
class Choice:
    kind: Kind
    count: int
    dim: int
    lists: int = 0
    pq_bytes: int = 0
    fp16: bool = False
    """Whether IVF and re-ranking codes keep all 16 bits of a value instead of 8."""
    why: str = ""

    @property
    def codes(self) -> str:
        """The part of the factory string that doesn't depend on the count."""
        scalar = "SQfp16" if self.fp16 else "SQ8"
        refined = f"PQ{self.pq_bytes}np,Refine({scalar})"
        return {"flat": "Flat", "hnsw": f"HNSW{HNSW_LINKS},SQfp16", "ivf": scalar, "ivfpq": refined}[self.kind]

    @property
    def factory(self) -> str:
        return f"IVF{self.lists},{self.codes}" if self.lists else self.codes

    @property
    def vector_bytes(self) -> int:
        """What one vector adds to a file."""
        scalar = self.dim * (2 if self.fp16 else 1)
        graph = 2 * self.dim + 8 * HNSW_LINKS + 16
        return {"flat": 4 * self.dim, "hnsw": graph, "ivf": scalar + 8, "ivfpq": self.pq_bytes + 8 + scalar}[self.kind]

    def files(self, memory: int) -> list[IndexFile]:
        """As few files of equal length as can each be built within `memory`."""
        copies = 2 if self.kind == "hnsw" else 1  # A graph is copied once, to put it in row order.
        most = max(1, int(memory * _FILE_SHARE) // (copies * self.vector_bytes))
        number = math.ceil(self.count / most)
        if number == 1:
            return [IndexFile("index.faiss", 0, self.count)]
        edges = pairwise(self.count * i // number for i in range(number + 1))
        return [IndexFile(f"index-{i:05d}.faiss", start, stop - start) for i, (start, stop) in enumerate(edges)]

    def resident_bytes(self, memory: int) -> int:
        """What searches read often. Re-ranking codes stay on disk, and each file has its own centroids."""
        tables = 4 * self.dim * (self.lists + (256 if self.pq_bytes else 0))
        per_vector = self.pq_bytes + 8 if self.kind == "ivfpq" else self.vector_bytes
        return self.count * per_vector + tables * len(self.files(memory))


def recall_target(settings: IndexSettings) -> float:
    """The gate's floor and a margin, so that chance doesn't refuse a good index."""
    return max(settings.min_index_recall, min(round(settings.min_index_recall + _MARGIN, 6), 0.999))


def choose(count: int, dim: int, settings: IndexSettings, live: IndexInfo | None, copies: int = 0) -> Choice:
    """The index for `count` rows, of which `copies` repeat another row and so give nothing to learn from."""
    kind, why = _auto(count, dim, settings, live) if settings.index == "auto" else (settings.index, "as asked")
    if count - copies < FEWEST[kind]:
        kind, why = "flat", f"{kind} needs at least {FEWEST[kind]:,} different vectors and there are {count - copies:,}"
    choice = _sized(kind, count, dim, settings, live)
    choice = replace(choice, lists=min(choice.lists, (count - copies) // _FEWEST_PER_LIST))
    notes = [f"{kind}: {why}"]
    if choice.fp16:
        notes.append(f"16-bit codes, since 8 bits fall short of recall {recall_target(settings):g}")
    if not _fits(choice, settings):
        notes.append(f"its {choice.resident_bytes(settings.memory) / 1e6:,.1f} MB exceed the search memory")
    return replace(choice, why="; ".join(notes))


def is_current(live: IndexInfo, settings: IndexSettings) -> bool:
    """Whether the same vectors under these settings would give the live index again."""
    choice = choose(live.count, live.dim, settings, live, live.copies)
    return (
        has_codes_of(live, choice)
        and choice.files(settings.memory) == live.files
        and (live.kind == "flat" or (live.target, live.seed) == (recall_target(settings), settings.seed))
    )


def has_codes_of(info: IndexInfo, choice: Choice) -> bool:
    return (info.kind, info.dim) == (choice.kind, choice.dim) and info.factory.endswith(choice.codes)


def needs_rebuild(info: IndexInfo) -> bool:
    """Whether tuning fell short and `train(..., previous=None, live=info)` can do better.

    A carried index is trained afresh, and a fresh one gets 16-bit codes, so this is true at most twice in a row.
    """
    return info.recall < info.target and (info.encoded < info.count or "SQ8" in info.factory)


def _auto(count: int, dim: int, settings: IndexSettings, live: IndexInfo | None) -> tuple[Kind, str]:
    def fits(kind: Kind) -> bool:
        return _fits(_sized(kind, count, dim, settings, live), settings)

    flat_bytes = 4 * dim * count
    outgrown = live and live.kind == "flat" and flat_bytes > _FLAT_BYTES * _FLAT_GRACE
    if live and not outgrown and count >= FEWEST[live.kind] and fits(live.kind):
        return live.kind, f"the live kind still suits {count:,} vectors"
    if flat_bytes <= _FLAT_BYTES and fits("flat"):
        return "flat", f"exact search is quick for {count:,} vectors"
    if fits("ivf") or count < FEWEST["ivfpq"]:
        problem = "would be slow" if flat_bytes > _FLAT_BYTES else "would not fit the search memory"
        return "ivf", f"exact search of {count:,} vectors {problem}"
    return "ivfpq", f"{count:,} vectors would not fit the search memory as ivf"


def _sized(kind: Kind, count: int, dim: int, settings: IndexSettings, live: IndexInfo | None) -> Choice:
    if kind in ("flat", "hnsw"):
        return Choice(kind, count, dim)
    target = recall_target(settings)
    lists = 2 ** round(math.log2(max(1, min(4 * math.sqrt(count), count / 40))))
    choice = Choice(kind, count, dim, lists, fp16=target > _SQ8_RECALL or _needed_16_bits(live, target))
    if kind == "ivf":
        return choice
    # A code's length must divide the dimension. Start from a byte per 8 values (4 for a high target) and shrink to fit.
    divisors = [size for size in range(dim, 0, -1) if dim % size == 0]
    longest = min(size for size in divisors if size * (4 if target > _SQ8_RECALL else 8) >= dim)
    options = [replace(choice, pq_bytes=size) for size in divisors if dim / 32 <= size <= longest]
    return next((option for option in options if _fits(option, settings)), options[-1])


def _needed_16_bits(live: IndexInfo | None, target: float) -> bool:
    if live is None or live.kind not in ("ivf", "ivfpq"):
        return False
    if "SQfp16" in live.factory:
        return target >= live.target
    return live.encoded == live.count and live.recall < min(live.target, target)


def _fits(choice: Choice, settings: IndexSettings) -> bool:
    return settings.search_memory is None or choice.resident_bytes(settings.memory) <= settings.search_memory
