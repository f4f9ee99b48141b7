"""Which stored vectors have gone unused for long.

Only `prune` removes versions, so it sees each one at least once. It notes since when it has found a vector in none,
and keeps those notes in `unused/`. Where they are lost, the wait begins again.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.io.tables import PARQUET_ERRORS, read_table, write_table
from lookalike.io.workspace import Workspace
from lookalike.progress import log
from lookalike.records.manifest import ITEMS_FILE, Manifest
from lookalike.store.hashes import HASH_TYPE
from lookalike.store.key_table import load_keys
from lookalike.store.parts import KEY_SCHEMA, backbone_of
from lookalike.store.store import Store
from lookalike.store.versions import STATE_FOLDER, Version

_QUERIES_FILE = "queries.parquet"
_FOLDER = "unused"
_NOTES = pa.schema({"hash": HASH_TYPE, "since": KEY_SCHEMA.field("seen").type})
_IDLE = "CREATE TABLE idle AS SELECT hash, max(seen) AS seen FROM stored GROUP BY hash HAVING bool_or(has_vector)"


def note_queries(state: Path, queries: pa.Table) -> None:
    """Say in a candidate's `state` folder which contents its held-out queries have."""
    pq.write_table(queries.select(["content_hash"]), state / _QUERIES_FILE)


def find_expired(workspace: Workspace, store: Store, present: Sequence[Version], days: float) -> dict[str, pa.Array]:
    """By backbone, the contents that no version, of any model, has indexed or been asked with for so many days.

    A backbone that no version uses has none: its vectors wait for a rollout, or for `prune --model`.
    """
    manifests = [version.manifest for version in present if version.manifest]
    backbones = sorted(set(map(backbone_of, manifests)))
    now = datetime.now(UTC)
    expired = {}
    for backbone in backbones:
        stored, location = store.vectors(backbone), store.at(_FOLDER, f"{backbone}.parquet")
        with workspace.connect() as db:
            load_keys(db, stored, [entry.name for entry in stored.entries()], ["hash", "has_vector", "seen"])
            db.execute(_IDLE)
            try:
                for used in _used(store, manifests):
                    db.register("used", used)
                    db.execute("DELETE FROM idle WHERE hash IN (SELECT content_hash FROM used)")
            except PARQUET_ERRORS:
                log.info("No vector is dropped while a version doesn't say which ones it uses")
                break
            db.register("notes", _read_notes(location))
            # An image that was read again since, as by a backfill, was in a catalogue then.
            query = "SELECT hash, greatest(coalesce(since, ?), seen) AS since FROM idle LEFT JOIN notes USING (hash)"
            notes = db.sql(query, params=[now]).to_arrow_table().cast(_NOTES)
        if store.writable and len(notes):
            write_table(location, notes)
        elif store.writable:
            storage.delete(location)
        is_old = pc.field("since") <= pa.scalar(now - timedelta(days=days), _NOTES.field("since").type)
        expired[backbone] = notes.filter(is_old)["hash"].combine_chunks()
    for entry in storage.list_files(store.at(_FOLDER)) if store.writable else ():
        if entry.name.removesuffix(".parquet") not in expired:
            storage.delete(store.at(_FOLDER, entry.name))
    return expired


def _used(store: Store, manifests: Sequence[Manifest]) -> Iterator[pa.Table]:
    for manifest in manifests:
        for names in [(ITEMS_FILE,), *([(STATE_FOLDER, _QUERIES_FILE)] if manifest.queries else [])]:
            with storage.open_read(join(store.versions.folder(manifest.version), *names)) as file:
                yield pq.ParquetFile(file).read(["content_hash"]).select(["content_hash"])


def _read_notes(location: str) -> pa.Table:
    with suppress(*PARQUET_ERRORS):
        return read_table(location).select(_NOTES.names).cast(_NOTES)
    return _NOTES.empty_table()
