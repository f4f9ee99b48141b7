"""Each data file's contents as a small table, kept in the store so that a file is read again only once it changes."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from lookalike.catalogue.columns import Column, choose, image_columns, key
from lookalike.catalogue.contents import IMAGES, Contents
from lookalike.catalogue.data_files import DataFile
from lookalike.catalogue.parquet_images import read_parquet_images
from lookalike.catalogue.parquet_tables import read_parquet
from lookalike.catalogue.tars import read_tar
from lookalike.io import sql, storage
from lookalike.io.locations import is_http, join
from lookalike.io.threads import read_ahead
from lookalike.progress import log, track
from lookalike.settings.catalogue import CatalogueSettings

OWN = "_lookalike_"
"""Begins the names of an inventory's own columns: those of `IMAGES`, and `file`."""
CLASS_NAMES = ("cls", "class", "labels", "finelabel")
STATUS = "status"
_FORMAT = 1
_FILES_AT_ONCE, _DOWNLOADS = 3, 16


class Inventories:
    """Those of one catalogue, under `folder`. They hold only columns that may be published, and no secrets.

    A name is that of the file's version, then that of the options, then the checksum of the inventory's own bytes.
    """

    def __init__(self, folder: str | None, settings: CatalogueSettings, *, writable: bool) -> None:
        self._folder, self._settings, self._writable = folder or "", settings, writable and bool(folder)
        self._is_listable = bool(folder) and not is_http(self._folder)
        options = settings.model_dump(include=set(CatalogueSettings.model_fields))
        named = [name for option, name in options.items() if option.endswith("_column") and name]
        self._named = {key(name) for name in (*named, *settings.keep_columns, *CLASS_NAMES, STATUS)}
        self._options = xxh3_64_hexdigest(repr((_FORMAT, settings.uri_column, sorted(self._named))).encode())

    @cached_property
    def _names(self) -> list[str]:
        """Listed on first use, since most catalogues have no data file."""
        with suppress(PermissionError):  # A reader need not be allowed to list.
            return [entry.name for entry in storage.list_files(self._folder)] if self._is_listable else []
        return []

    @cached_property
    def _known(self) -> dict[str, str]:
        return {name.rpartition("-")[0]: name for name in self._names}

    def knows(self, file: DataFile) -> bool:
        return self._key(file) in self._known

    def gather(self, db: sql.Connection, paths: dict[DataFile, Path], digests: Collection[DataFile] = ()) -> None:
        """Put each file's inventory at its path. Those of `digests` are taken anew, with a digest of every image."""
        stored = [file for file in paths if file not in digests]
        names = (self._known.get(self._key(file)) for file in stored)
        for file, data in zip(stored, read_ahead(self._stored, names, _DOWNLOADS), strict=True):
            if data:
                paths[file].write_bytes(data)
        if not (new := [file for file in paths if file in digests or not paths[file].exists()]):
            return
        log.info("Taking an inventory of data files: %s of %s", f"{len(new):,}", f"{len(paths):,}")
        is_wanted = cache(self._is_wanted)

        def read(file: DataFile) -> Contents:
            if file.is_tar:
                return read_tar(file, self._settings.uri_column, is_wanted)
            return read_parquet_images(file, self._settings, is_wanted, digests=file in digests)

        with track("Listing", len(new), "files") as advance:
            for file, contents in zip(new, read_ahead(read, new, _FILES_AT_ONCE), strict=True):
                _write(db, file, contents, paths[file], is_wanted)
                self._store(file, paths[file].read_bytes())
                advance(1)

    def gather_any(self, db: sql.Connection, file: DataFile, path: Path) -> None:
        """For where the images lie, an inventory that was taken under any options will do."""
        if data := self._stored(next((name for name in self._names if name.startswith(file.version)), None)):
            path.write_bytes(data)
        else:
            self.gather(db, {file: path})

    def forget_all_but(self, files: Sequence[DataFile]) -> None:
        versions = {file.version for file in files}
        for name in self._names if self._writable else ():
            if name.partition("-")[0] not in versions:
                storage.delete(join(self._folder, name))

    def _is_wanted(self, name: str) -> bool:
        plain = CatalogueSettings()
        plays_a_part = choose([Column(name, "")], plain, need_image=False).parts or image_columns([name], plain)
        return key(name) in self._named or bool(plays_a_part)

    def _key(self, file: DataFile) -> str:
        return f"{file.version}-{self._options}"

    def _stored(self, name: str | None) -> bytes | None:
        if name:
            with suppress(FileNotFoundError):  # A rival has replaced it.
                data = storage.read_bytes(join(self._folder, name))
                return data if name.endswith(_ending(data)) else None
        return None

    def _store(self, file: DataFile, data: bytes) -> None:
        if self._writable:
            name, old = self._key(file) + _ending(data), self._known.get(self._key(file))
            storage.write_bytes(join(self._folder, name), data)
            self._known[self._key(file)] = name
            if old and old != name:
                storage.delete(join(self._folder, old))


def _ending(data: bytes) -> str:
    return f"-{xxh3_64_hexdigest(data)}.parquet"


def _write(
    db: sql.Connection, file: DataFile, contents: Contents, path: Path, is_wanted: Callable[[str], bool]
) -> None:
    rows = path.with_name("rows")
    pq.write_table(contents.rows, rows)
    # Index columns are among those that `read_parquet` finds, and partitions are added when the inventory is read.
    texts = [
        f"{f'redacted({it.text})' if is_wanted(it.name) else 'NULL::VARCHAR'} AS {sql.identifier(it.name or '_')}"
        for it in read_parquet(db, [rows])
    ]
    own = [f"images.{name} AS {OWN}{name}" for name in IMAGES.names]
    db.register("images", contents.image_table())
    db.execute(f"""
        COPY (
            SELECT {", ".join(texts + own)}, '{file.version}' AS {OWN}file
            FROM images JOIN raw USING (row) ORDER BY images.row, images.position
        ) TO {sql.literal(path)} (FORMAT parquet, COMPRESSION zstd);
        DROP VIEW raw
    """)
    db.unregister("images")
    rows.unlink()
