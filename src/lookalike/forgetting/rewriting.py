"""Writing a version again, under another name, without the photos that were taken down."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.errors import DamagedError
from lookalike.forgetting import reports
from lookalike.forgetting.traces import Traces
from lookalike.index import arrays
from lookalike.index.layout import map_index
from lookalike.index.quantizer import Quantizer
from lookalike.index.reader import IndexReader
from lookalike.index.removing import lists_around, remove_rows
from lookalike.index.state import QUANTIZER_FILE, Previous
from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.io.tables import is_among
from lookalike.io.workspace import Workspace
from lookalike.model.head import apply_head, load_head
from lookalike.plan.items import count_different
from lookalike.records.manifest import ITEMS_FILE, MODEL_FOLDER, REJECTED_FILE, REPORT_FILE, Manifest
from lookalike.records.model import HEAD_FILE
from lookalike.store import checksums, documents
from lookalike.store.masking import mask_items
from lookalike.store.parts import backbone_of
from lookalike.store.store import Store
from lookalike.store.takedowns import REASON
from lookalike.store.versions import STATE_FOLDER

_GROUP_ROWS = 65536


class Rewrite:
    """Of one version, whose `items` have been found. Its own files are only read."""

    def __init__(self, workspace: Workspace, store: Store, traces: Traces, manifest: Manifest, items: pa.Table) -> None:
        self._workspace, self._store, self._traces = workspace, store, traces
        self._manifest, self._items = manifest, items
        self._source = store.versions.folder(manifest.version)
        self._scratch = workspace.scratch()
        self._tables = {name for name in manifest.files if name.endswith(".parquet") and "/" not in name} - {ITEMS_FILE}
        self._naming_tables = [name for name in self._tables if traces.are_listed_in(self._at(name))]

    def is_needed(self) -> bool:
        """One that never indexed the photos may still name them, show them as queries, or have one as a centroid."""
        if self._naming_tables or len(self._items) or self._store.versions.shows_queries(self._manifest):
            return True
        document = documents.dump(self._manifest)
        if documents.with_texts(document, self._traces.mask_text) != document:
            return True
        with suppress(FileNotFoundError):
            if reports.names_any(storage.read_bytes(self._at(REPORT_FILE)), self._traces):
                return True
        return self._has_centroid()

    def save_as(self, name: str) -> None:
        """Raises `DamagedError` if the items or the index are. Any other file that is damaged is missing afterwards."""
        folder = self._workspace.scratch()
        try:
            manifest = replace(self._write_index(folder), version=name)
            self._write_pages_and_tables(folder, name)
            manifest = self._recounted(manifest, folder)
            gone = {file.name for file in self._manifest.index.files} - {file.name for file in manifest.index.files}
            written = checksums.describe_files(folder, (path.name for path in folder.iterdir()))
            self._store.versions.put_files(folder, replace(manifest, files=written))
        finally:
            for each in folder, self._scratch:
                shutil.rmtree(each)
        for file in self._manifest.files:
            with suppress(FileNotFoundError):  # A night restores a live version's model.
                if file.startswith(f"{MODEL_FOLDER}/"):
                    storage.copy(self._at(file), join(self._store.versions.folder(name), *file.split("/")))
        files = {file: info for file, info in (self._manifest.files | written).items() if file not in gone}
        document = documents.with_texts(documents.dump(replace(manifest, files=files)), self._traces.mask_text)
        self._store.versions.write_manifest(documents.parse(Manifest, document, name))

    def _write_index(self, folder: Path) -> Manifest:
        info, rows = self._manifest.index, self._items["row"].to_numpy()
        (source,) = {self._sound(file.name).parent for file in info.files}
        state = self._scratch / STATE_FOLDER
        for entry in storage.list_files(self._at(STATE_FOLDER)):
            with suppress(FileNotFoundError):
                storage.download(self._at(f"{STATE_FOLDER}/{entry.name}"), state / entry.name)
        # The parts may have lost the vectors. Copies are equal, so one row of each content will do.
        first = np.unique(self._items["content_hash"].to_pylist(), return_index=True)[1]
        unwanted = np.concatenate([self._stored_vectors, IndexReader(source, info).reconstruct(rows[first])])
        info = remove_rows(Previous(str(source), str(state), info), rows, unwanted, folder, folder / STATE_FOLDER)
        return replace(self._manifest, index=replace(info, copies=max(info.copies - len(rows) + len(first), 0)))

    def _write_pages_and_tables(self, folder: Path, name: str) -> None:
        traces, versions = self._traces, self._store.versions
        _copy_table(self._sound(ITEMS_FILE), folder, lambda rows: rows.filter(pc.invert(self._has_content(rows))))
        rejections = self._items.append_column("reason", pa.repeat(REASON, len(self._items)))
        for table in self._tables:
            with suppress(DamagedError):
                added = [mask_items(rejections, pc.is_valid(rejections["id"]))] if table == REJECTED_FILE else []
                _copy_table(self._sound(table), folder, self._masked, added)

        def renamed(page: bytes) -> bytes:
            return reports.without_pictures(page, traces).replace(self._manifest.version.encode(), name.encode())

        page = b""
        with suppress(FileNotFoundError):
            page = renamed(storage.read_bytes(self._at(REPORT_FILE)))
        (folder / REPORT_FILE).write_bytes(page)
        if self._manifest.gate.used_held_out:
            storage.write_bytes(versions.queries_report(name), page)

    def _recounted(self, manifest: Manifest, folder: Path) -> Manifest:
        """As though the items had been rejected when it was built, so that no later gate misses them."""
        if not (count := len(self._items)):
            return manifest
        with self._workspace.connect() as db:
            products, photos = count_different(db, folder / ITEMS_FILE)
        counts = replace(manifest.counts, products=products, photos=photos)
        counts = replace(counts, indexed=counts.indexed - count, rejected=counts.rejected + count)
        lost = {"items": count, "images": len(pc.unique(self._items["content_hash"]))}
        memory = {
            measure: [replace(peak, value=peak.value - lost.get(measure, 0)) for peak in peaks]
            for measure, peaks in manifest.gate.memory.items()
        }
        # No listing has this digest, so the next night builds a version that the gate has seen, with a whole report.
        digest = hashlib.sha256(f"{manifest.digest} {REASON}".encode()).hexdigest()[:32]
        return replace(manifest, counts=counts, digest=digest, gate=replace(manifest.gate, memory=memory))

    def _has_content(self, rows: pa.Table) -> pa.ChunkedArray:
        return is_among(rows["content_hash"], self._traces.hashes)

    def _masked(self, rows: pa.Table) -> pa.Table:
        if "uri" not in rows.column_names:
            return rows
        which = is_among(rows["uri"], self._traces.addresses)
        return mask_items(
            rows, pc.or_(which, self._has_content(rows)) if "content_hash" in rows.column_names else which
        )

    def _has_centroid(self) -> bool:
        """Centroids are handed on from night to night, so one may outlast its photo."""
        if not (self._manifest.index.factory.startswith("IVF") and len(self._stored_vectors)):
            return False
        try:
            index = Quantizer.load(self._at(f"{STATE_FOLDER}/{QUANTIZER_FILE}")).index
        except arrays.UNREADABLE:
            index = map_index(self._sound(self._manifest.index.files[0].name))
        return bool(len(lists_around(index, self._stored_vectors)))

    @cached_property
    def _stored_vectors(self) -> NDArray[np.float32]:
        """The photos' vectors, as this version's index would hold them."""
        model, head = self._manifest.model, f"{MODEL_FOLDER}/{HEAD_FILE}"
        dim = model.backbone_dim if model else self._manifest.index.dim
        vectors = self._traces.stored_vectors(backbone_of(self._manifest), dim)
        with suppress(DamagedError):
            return apply_head(load_head(self._sound(head).parent) if head in self._manifest.files else None, vectors)
        return np.empty((0, self._manifest.index.dim), np.float32)

    def _at(self, name: str) -> str:
        return join(self._source, *name.split("/"))

    def _sound(self, name: str) -> Path:
        """A local copy that matches its checksum, so that damage never gets a new one."""
        return checksums.sound_copy(self._source, self._manifest, name, self._scratch)


def _copy_table(
    source: Path, folder: Path, change: Callable[[pa.Table], pa.Table], added: Iterable[pa.Table] = ()
) -> None:
    file = pq.ParquetFile(source)
    schema = pa.schema(field.with_nullable(True) for field in file.schema_arrow)
    with pq.ParquetWriter(folder / source.name, schema, compression="zstd") as out:
        for batch in file.iter_batches(_GROUP_ROWS):
            if rows := change(pa.table(batch).cast(schema)):
                out.write_table(rows)
        for rows in filter(None, added):
            out.write_table(rows.select(schema.names).cast(schema))
