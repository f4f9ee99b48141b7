"""What a store holds of some contents: their items, their addresses and their vectors."""

import html
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.io.tables import UNREADABLE, is_among, rows_among
from lookalike.io.threads import read_ahead
from lookalike.records.manifest import CHANGES_FILE, ITEMS_FILE
from lookalike.store.hashes import fixed_bytes
from lookalike.store.masking import shows
from lookalike.store.parts import PartDamagedError, PartGoneError, Parts
from lookalike.store.store import Store
from lookalike.store.takedowns import MASK, masked, public_id

_ITEM = ["id", "uri", "label", "content_hash"]

Part = tuple[Parts, str]


def read_parts(
    store: Store, columns: Sequence[str], choose: Callable[[pa.Table], pa.ChunkedArray]
) -> dict[Part, pa.Table]:
    """The chosen rows of each part that has any, whatever its model. A writer sets damaged parts aside."""

    def read(part: Part) -> pa.Table | None:
        with suppress(PartDamagedError):
            rows = part[0].read(part[1], lambda file: file.read(columns).select(columns))
            return rows.filter(choose(rows))
        return None

    while True:
        spaces = map(store.vectors, storage.list_folders(store.at("vectors")))
        parts = [(space, entry.name) for space in spaces for entry in space.entries()]
        with suppress(PartGoneError):  # It was compacted into one that is not listed here.
            return {part: rows for part, rows in zip(parts, read_ahead(read, parts, 8), strict=True) if rows}


class Traces:
    """Vector parts are searched when it is made, and a version when it is first asked about."""

    def __init__(self, store: Store, hashes: Collection[bytes]) -> None:
        self._store, self.hashes = store, hashes
        self.parts = read_parts(store, ["uri", "hash", "has_vector"], partial(shows, hashes=hashes))
        self.addresses: set[str] = set()
        self.ids: set[str] = set()
        """Only those that give an address away."""
        self._items: dict[str, pa.Table | None] = {}
        self._vectors: dict[str, NDArray[np.float32]] = {}
        for rows in self.parts.values():
            self._note_addresses(rows)

    def items(self, version: str) -> pa.Table | None:
        """The version's items that have these contents, each with its `row`. None if its table is unreadable."""
        if version not in self._items:
            self._items[version] = None
            with suppress(*UNREADABLE):
                found = self._items[version] = rows_among(self._location(version), {"content_hash": self.hashes}, _ITEM)
                self._note_addresses(found)
                self._note_ids(found)
            with suppress(*UNREADABLE):  # Its changes name what it removed, which nothing else may still do.
                removed = rows_among(self._location(version, CHANGES_FILE), {"content_hash": self.hashes}, _ITEM)
                self._note_addresses(removed)
                self._note_ids(removed)
        return self._items[version]

    def are_listed_in(self, table: str) -> bool:
        """Whether the table at this location has one of the addresses. The ids that it gives them are noted."""
        with suppress(*UNREADABLE):
            self._note_ids(found := rows_among(table, {"uri": self.addresses}, ["id", "uri"]))
            return bool(found)
        return False

    def contents(self) -> set[bytes]:
        """Those that were found."""
        in_versions = (items["content_hash"] for items in self._items.values() if items)
        return {
            each
            for found in (*in_versions, *(rows["hash"] for rows in self.parts.values()))
            for each in found.to_pylist()
        }

    def leave_out_reused(self, live: str) -> None:
        """A name that the live version gives to another photo is that photo's now."""
        with suppress(*UNREADABLE):
            for column, names in ("uri", self.addresses), ("id", self.ids):
                found = rows_among(self._location(live), {column: names}, _ITEM)
                names -= set(found.filter(pc.invert(is_among(found["content_hash"], self.hashes)))[column].to_pylist())

    def stored_vectors(self, backbone: str, dim: int) -> NDArray[np.float32]:
        def read(file: pq.ParquetFile) -> NDArray[np.float16]:
            rows = file.read(["hash", "has_vector", "vector"]).filter(pc.field("has_vector"))
            vectors = rows.filter(is_among(rows["hash"], self.hashes))["vector"]
            return fixed_bytes(vectors.combine_chunks()).view("<f2")

        if backbone not in self._vectors:
            found = [np.empty((0, dim), np.float16)]
            for space, name in self.parts:
                with suppress(PartGoneError):
                    found += [space.read(name, read)] if space.backbone == backbone else []
            self._vectors[backbone] = np.concatenate(found).astype(np.float32)
        return self._vectors[backbone]

    def mask_text(self, text: str) -> str:
        """Plain text or HTML, with masks in place of the addresses. A bare word or number is taken for itself."""
        for name in sorted({*self.addresses, *self.ids}, key=len, reverse=True):
            for spelling in {name, html.escape(name).replace("&#x27;", "&#39;").replace("&quot;", "&#34;")}:
                if spelling in text and re.search(r"/|\.[^\d]", name):
                    text = re.sub(rf"(?<![\w/.-]){re.escape(spelling)}(?![\w/-]|\.\w)", masked(name), text)
        return text

    def _note_addresses(self, rows: pa.Table) -> None:
        self.addresses.update(uri for uri in rows["uri"].drop_null().to_pylist() if not uri.startswith(MASK))

    def _note_ids(self, rows: pa.Table) -> None:
        ids = zip(rows["id"].to_pylist(), rows["uri"].to_pylist(), strict=True)
        self.ids.update(id for id, uri in ids if public_id(id, uri) != id)

    def _location(self, version: str, table: str = ITEMS_FILE) -> str:
        return join(self._store.versions.folder(version), table)
