"""A version's items with their vectors, as one Parquet table that is itself a catalogue."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.errors import LookalikeError, UsageError
from lookalike.io import sql, storage
from lookalike.io.local import whole_file
from lookalike.io.locations import absolute, is_http, is_local, redact
from lookalike.io.threads import read_ahead
from lookalike.io.workspace import Workspace
from lookalike.model.head import apply_head, load_head
from lookalike.plan.vectors import StoredVectors
from lookalike.progress import counted, track
from lookalike.records.manifest import ITEMS_FILE, MODEL_FOLDER, Manifest
from lookalike.records.model import HEAD_FILE
from lookalike.search import Searcher, open_source
from lookalike.store import checksums, parts
from lookalike.store.key_table import load_keys
from lookalike.store.store import Store

Batches = Iterator[tuple[pa.RecordBatch, NDArray[np.float32]]]
"""Items, and the unit vector of each."""

_BATCH_NUMBERS = 2**22


@dataclass(frozen=True)
class Exported:
    version: str
    model: str | None
    items: int
    dim: int
    exact: bool
    """False where the vectors were decoded from an index's short codes."""


def export(source: str, output: str, version: str | None, *, from_index: bool, memory_bytes: int) -> Exported:
    """Write the table, whole or not at all. A store gives its stored vectors, and a download what its index keeps."""
    store, output = Store(absolute(source)), absolute(output)
    if not output.lower().endswith(".parquet") or is_http(output):
        raise UsageError(f"Expected a path or a bucket's key that ends in .parquet, found {redact(output)}.")
    with Workspace(memory_bytes) as workspace:
        # A web server doesn't list the parts.
        if not from_index and not is_http(store.location) and store.exists():
            manifest, exact = store.versions.manifest(version or store.live_name()), True
            folder = store.versions.folder(manifest.version)
            items = checksums.sound_copy(folder, manifest, ITEMS_FILE, workspace.scratch())
            batches = _from_parts(store, manifest, items, workspace)
        else:
            searcher = open_source(source, version)
            manifest = searcher.manifest
            exact = manifest.index.factory == "Flat" or "SQfp16" in manifest.index.factory
            if not (exact or from_index):
                raise UsageError(
                    f"A download, or a store over HTTP, has only the index, and this one ({manifest.index.factory}) "
                    "keeps its vectors as short codes. Export from the store's folder or bucket for the full vectors, "
                    "or add --from-index for what the codes give."
                )
            checksums.require(searcher.folder, manifest, manifest.searched_files)
            items = searcher.folder / ITEMS_FILE
            batches = _from_index(searcher, items)
        path = Path(output) if is_local(output) else workspace.scratch() / "table"
        count = _write(path, pq.read_schema(items), manifest, batches)
        if not is_local(output):
            storage.upload(path, output)
    return Exported(manifest.version, manifest.fingerprint, count, manifest.index.dim, exact)


def _batch_rows(manifest: Manifest) -> int:
    return max(_BATCH_NUMBERS // max(manifest.index.dim, manifest.model.backbone_dim if manifest.model else 0), 1)


def _from_parts(store: Store, manifest: Manifest, items: Path, workspace: Workspace) -> Batches:
    """In the order in which the vectors lie, so that each part is read once."""
    model, head = manifest.model, None
    if (name := f"{MODEL_FOLDER}/{HEAD_FILE}") in manifest.files:
        folder = store.versions.folder(manifest.version)
        head = load_head(checksums.sound_copy(folder, manifest, name, workspace.scratch()).parent)
    stored = store.vectors(parts.backbone_of(manifest))
    names = tuple(entry.name for entry in stored.entries())
    with workspace.connect() as db:
        load_keys(db, stored, names, ["hash", "has_vector"])
        db.execute(f"""
            CREATE TABLE placed AS SELECT items.*, _place FROM {sql.parquet([items])} AS items LEFT JOIN (
                SELECT hash AS content_hash, min(place) AS _place FROM stored WHERE has_vector GROUP BY hash
            ) USING (content_hash);
            DROP TABLE stored
        """)
        if missing := db.sql("SELECT count(*) FROM placed WHERE _place IS NULL").fetchall()[0][0]:
            raise LookalikeError(
                f"{store} no longer has the vectors of {counted(missing, 'item')} of {manifest.version}. "
                "Reindex to make them again, or add --from-index for what the index keeps."
            )

        def read(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, NDArray[np.float32]]:
            directory = workspace.scratch() / "directory.npy"
            np.save(directory, batch["_place"].to_numpy().astype(np.uint64)[None])
            dim = model.backbone_dim if model else manifest.index.dim
            vectors = StoredVectors(store, stored.backbone, names, str(directory), len(batch), dim)
            found = vectors.take(np.arange(len(batch)))
            directory.unlink()
            return batch, apply_head(head, found)

        yield from read_ahead(read, db.sql("FROM placed ORDER BY _place, id").to_arrow_reader(_batch_rows(manifest)), 2)


def _from_index(searcher: Searcher, items: Path) -> Batches:
    start = 0
    with pq.ParquetFile(items, pre_buffer=False) as file:
        for batch in file.iter_batches(_batch_rows(searcher.manifest)):
            yield batch, searcher.index.reconstruct(np.arange(start, start + len(batch)))
            start += len(batch)


def _write(path: Path, items: pa.Schema, manifest: Manifest, batches: Batches) -> int:
    dim, count = manifest.index.dim, 0
    described = [field for field in items if field.name != "content_hash"]
    about = {"lookalike.version": manifest.version, "lookalike.model": manifest.fingerprint or ""}
    schema = pa.schema([*described, ("vector", pa.list_(pa.float32(), dim))], about)
    names = [field.name for field in described]
    # Vectors barely compress, and decode several times faster when they are stored plain.
    options = {"compression": dict.fromkeys(names, "zstd"), "use_dictionary": names[2:], "write_statistics": names}
    with (
        whole_file(path) as file,
        pq.ParquetWriter(file, schema, **options) as writer,
        track("Exporting", manifest.index.count, "items") as advance,
    ):
        for batch, vectors in batches:
            columns = [batch[field.name].cast(field.type) for field in described]
            writer.write_batch(
                pa.record_batch([*columns, pa.FixedSizeListArray.from_arrays(vectors.ravel(), dim)], schema)
            )
            count += len(batch)
            advance(len(batch))
    return count
