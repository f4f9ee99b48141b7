"""Whether a file is the one that was described, and putting a sound copy in the place of one that isn't."""

import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lookalike.errors import DamagedError
from lookalike.io import storage
from lookalike.io.digests import read_digest
from lookalike.io.locations import is_local, join
from lookalike.records.manifest import FileInfo, Manifest

Files = Mapping[str, FileInfo]
"""By name below a folder, with forward slashes."""


def describe(location: str | Path) -> FileInfo | None:
    """Read from where it lies, whole. None if nothing is there."""
    try:
        return FileInfo(*read_digest(location))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def describe_files(folder: str | Path, names: Iterable[str]) -> dict[str, FileInfo]:
    """Those of `names` that are there."""
    names = sorted(names)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda name: describe(join(str(folder), *name.split("/"))), names)
        return {name: file for name, file in zip(names, found, strict=True) if file}


def mismatches(folder: str | Path, files: Files) -> list[str]:
    """The files that are missing from `folder`, or differ."""
    found = describe_files(folder, files)
    return [name for name, file in files.items() if found.get(name) != file]


def require(folder: str | Path, manifest: Manifest, names: Iterable[str]) -> None:
    """Raise unless these files of a version are the ones that its manifest describes."""
    if wrong := mismatches(folder, {name: manifest.files[name] for name in names}):
        raise DamagedError(f"{wrong[0]} of {manifest.version} is missing or damaged: it fails its checksum.")


def sound_copy(folder: str, manifest: Manifest, name: str, scratch: Path) -> Path:
    """One file of the version in `folder`, checked: itself, or a download under the same name in `scratch`."""
    local = Path(folder) if is_local(folder) else scratch
    if not is_local(folder):
        with suppress(FileNotFoundError):
            storage.download(join(folder, *name.split("/")), local / name)
    require(local, manifest, [name])
    return local / name


def restore(location: str, file: FileInfo, copies: Iterable[str]) -> bool:
    """Put the first of `copies` that matches `file` at `location`. Returns whether a sound file is there now."""
    for copy in copies:
        if describe(copy) == file:
            # Not a link, or the next damage would take both.
            with tempfile.TemporaryDirectory(prefix="lookalike-") as scratch:
                storage.upload(storage.local_copy(copy, Path(scratch)), location)
            return describe(location) == file
    return False
