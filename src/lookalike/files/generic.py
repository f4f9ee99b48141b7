"""Storage on any other fsspec file system, through the calls that neither glob nor cache."""

import posixpath
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, BinaryIO

import fsspec

from lookalike.errors import UsageError
from lookalike.files.backend import CHUNK_BYTES, Backend, Entry, temporary_name
from lookalike.files.locations import redact

_TIME_KEYS = ("mtime", "updated", "last_modified", "LastModified", "modify", "created")
_TOKEN_KEYS = ("etag", "ETag", "md5Hash", "generation", "blob_id", "sha")


class Generic(Backend):
    def size(self, location: str) -> int:
        fs, path = _open(location)
        return int(fs.info(path)["size"])

    def open(self, location: str) -> BinaryIO:
        fs, path = _open(location)
        return fs.open(path, "rb")

    def stream(self, location: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        fs, path = _open(location)
        size = self.size(location)
        for offset in range(start, size, 8 * CHUNK_BYTES):
            yield fs.cat_file(path, offset, min(offset + 8 * CHUNK_BYTES, size))

    def write(self, location: str, source: BinaryIO, *, create: bool = False) -> None:
        fs, path = _open(location)
        # The asynchronous file systems are object stores: they have no folders, and a key appears whole.
        if not fs.async_impl:
            fs.makedirs(posixpath.dirname(path), exist_ok=True)
        if create:
            try:
                fs.pipe_file(path, source.read(), mode="create")
            except Exception as error:
                if fs.exists(path):
                    raise FileExistsError(f"{redact(location)} already exists") from error
                raise
            return
        temporary = posixpath.join(posixpath.dirname(path), temporary_name())
        try:
            with fs.open(temporary, "wb") as file:
                shutil.copyfileobj(source, file, CHUNK_BYTES)
            if type(fs).mv is fsspec.AbstractFileSystem.mv:  # The inherited one globs.
                fs.cp_file(temporary, path)
            else:
                fs.mv(temporary, path)
        finally:
            with suppress(OSError):
                fs.rm_file(temporary)

    def walk(self, prefix: str, *, recursive: bool = True) -> Iterator[Entry]:
        # `find` and `walk` pass over a folder that they can't read.
        fs, root = _open(prefix)
        pending = [("", _list(fs, root))]
        while pending:
            folder, children = pending.pop()
            for info in children:
                name = folder + _name(info)
                if info["type"] == "file":
                    yield _entry(name, info)
                elif info["type"] == "directory" and recursive:
                    pending.append((name + "/", _list(fs, info["name"])))

    def folders(self, prefix: str) -> list[str]:
        return [_name(info) for info in _list(*_open(prefix)) if info["type"] == "directory"]

    def delete(self, location: str) -> None:
        fs, path = _open(location)
        with suppress(FileNotFoundError):
            fs.rm_file(path)

    def delete_tree(self, prefix: str) -> None:
        super().delete_tree(prefix)
        for name in self.folders(prefix):
            self.delete_tree(f"{prefix}/{name}")
        fs, path = _open(prefix)
        if not fs.async_impl:
            with suppress(FileNotFoundError):
                fs.rmdir(path)


def _open(location: str) -> tuple[Any, str]:
    scheme = location.split("://")[0]
    try:
        if "::" in scheme:
            fs, path = fsspec.url_to_fs(location)
        else:  # `url_to_fs` would read a `::` in a file's name as a second file system.
            kind = fsspec.get_filesystem_class(scheme)
            fs, path = kind(**kind._get_kwargs_from_urls(location)), kind._strip_protocol(location)
    except (ImportError, ValueError) as error:
        raise UsageError(redact(f"Can't open {location}: {error}")) from None
    fs.invalidate_cache()
    fs.dircache.clear()
    return fs, path


def _list(fs: Any, path: str) -> list[dict[str, Any]]:
    try:
        return [info for info in fs.ls(path, detail=True) if info["name"].strip("/") != path.strip("/")]
    except FileNotFoundError:
        return []


def _name(info: dict[str, Any]) -> str:
    return posixpath.basename(info["name"].rstrip("/"))


def _entry(name: str, info: dict[str, Any]) -> Entry:
    # A file with no time counts as just written: it is read again, and never pruned early.
    time = next((info[key] for key in _TIME_KEYS if info.get(key)), datetime.now(UTC))
    if isinstance(time, str):
        time = datetime.fromisoformat(f"{time[:8]}T{time[8:]}" if time[:14].isdigit() else time)
    elif not isinstance(time, datetime):
        time = datetime.fromtimestamp(time, UTC)
    time = time if time.tzinfo else time.replace(tzinfo=UTC)
    token = next((info[key] for key in _TOKEN_KEYS if info.get(key)), f"{info['size']}-{time.timestamp()}")
    return Entry(name, info["size"], time, str(token))
