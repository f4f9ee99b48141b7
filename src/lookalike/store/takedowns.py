"""The contents that were taken down. Each has a record that is named for its hash, and holds no address."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from lookalike.errors import DamagedError
from lookalike.io import storage
from lookalike.io.locations import IMAGE_EXTENSION
from lookalike.io.threads import read_ahead
from lookalike.store.layout import TAKEDOWNS, Layout

REASON = "taken down"
MASK = "taken-down:"
_COPIES = "json", "spare"
_RECORD = re.compile(r"([0-9a-f]{32})\.(?:json|spare)")
_LIKE_AN_ADDRESS = re.compile(rf"(?i)://|{IMAGE_EXTENSION}\b")


def masked(name: str) -> str:
    """What stands for an address or an id, so that the store knows it again without holding it."""
    digest = hashlib.md5(name.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return name if name.startswith(MASK) else MASK + digest


def public_id(id: str, uri: str | None) -> str:
    """The id of an item that was taken down: its own, unless that gives its address away, as a file's path does."""
    has_file_name = uri is not None and re.split("[/#]", uri)[-1] in id
    return masked(id) if has_file_name or _LIKE_AN_ADDRESS.search(id) else id


@dataclass(frozen=True)
class Takedown:
    hash: str
    time: datetime
    names: list[str]
    """The masks of the ids and addresses by which it was asked for."""


@dataclass(frozen=True)
class Takedowns:
    _root: Layout

    def hashes(self) -> frozenset[bytes]:
        """From the records' names, so that damage lifts no block. A writer restores a copy that is lost."""
        found = (_RECORD.fullmatch(entry.name) for entry in storage.list_files(self._root.at(TAKEDOWNS)))
        copies = Counter(bytes.fromhex(match[1]) for match in found if match)
        for content, count in copies.items():
            if count < len(_COPIES) and self._root.writable:
                self.add(content, [])
        return frozenset(copies)

    def record(self, content: bytes) -> Takedown | None:
        from lookalike.store import documents  # Here, so that a part can be written without pydantic.

        for location in self._locations(content):
            with suppress(FileNotFoundError, DamagedError):
                return documents.parse(Takedown, storage.read_bytes(location), "A takedown")
        return None

    def named(self, names: Collection[str]) -> dict[str, Takedown]:
        """The latest takedown under each of these ids and addresses that has had one."""
        records = filter(None, read_ahead(self.record, sorted(self.hashes()), 16))
        latest = {mask: each for each in sorted(records, key=lambda each: each.time) for mask in each.names}
        return {name: latest[masked(name)] for name in names if masked(name) in latest}

    def add(self, content: bytes, names: Collection[str]) -> None:
        """Safe to repeat."""
        from lookalike.store import documents

        # First, so that no release that would index the photo again opens a store in which it is blocked.
        self._root.write_marker(has_takedowns=True)
        known = self.record(content) or Takedown(content.hex(), datetime.now(UTC), [])
        record = Takedown(known.hash, known.time, sorted({*known.names, *map(masked, names)}))
        for location in self._locations(content):
            storage.write_bytes(location, documents.dump(record))

    def _locations(self, content: bytes) -> list[str]:
        return [self._root.at(TAKEDOWNS, f"{content.hex()}.{copy}") for copy in _COPIES]
