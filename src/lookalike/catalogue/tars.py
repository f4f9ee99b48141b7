"""The contents of a tar, read as WebDataset does: files that share a name up to its first dot make one sample.

The headers are parsed here because `tarfile` takes longer over a sample's six of them than its image takes to arrive.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128

from lookalike.catalogue.columns import ColumnError, key
from lookalike.catalogue.contents import Contents, Image
from lookalike.catalogue.data_files import DataFile
from lookalike.catalogue.folder import HIDDEN, IMAGE_BYTES, NOT_IMAGE
from lookalike.errors import LookalikeError
from lookalike.io.locations import IMAGE_EXTENSION, redact
from lookalike.io.packed import PIECE_BYTES, Place, read_range
from lookalike.io.retry import retried
from lookalike.io.threads import read_ahead

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_REQUEST_BYTES, _REQUESTS = 2 * PIECE_BYTES, 3
_MOST_TEXT_BYTES = 2**24
_FILE, _HARD_LINK, _LINK, _PAX, _LONG_NAME, _LONG_LINK = b"0", b"1", b"2", b"x", b"L", b"K"
_PAX_RECORD = re.compile(rb"(?m)^\d+ (path|linkpath|size)=(.*)$")
_TEXT = re.compile(r"(?i)\.(json|txt|text|cls)$")
_IMAGE = re.compile(f"(?i){IMAGE_EXTENSION}$")
_IS_HIDDEN, _IS_OTHER = re.compile(HIDDEN).search, re.compile(NOT_IMAGE).search


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    start: int
    size: int
    digest: str | None
    """None for a link to what the tar doesn't hold."""
    text: bytes
    is_image: bool


@dataclass(slots=True)
class _Sample:
    members: dict[str, _Member] = field(default_factory=dict)
    """By what follows the first dot."""
    fields: dict[str, Any] = field(default_factory=dict)


def read_tar(file: DataFile, asked: str | None, is_wanted: Callable[[str], bool]) -> Contents:
    """`asked` picks the images with one ending, such as `jpg` where there is also a `mask.png`."""
    samples = _samples(file, is_wanted)
    if asked and samples and not any(key(ending) == key(asked) for it in samples for ending in it.members):
        endings = ", ".join(map(repr, samples[0].members))
        raise ColumnError(f"--uri-column names {asked!r}, but the files of a sample end in {endings}.", "uri")
    images = []
    usual = {ending for it in samples if any(one.is_image for one in it.members.values()) for ending in it.members}
    for row, sample in enumerate(samples, 1):
        members = sorted(sample.members.items())
        found = [it for ending, it in members if (key(ending) == key(asked) if asked else it.is_image)]
        for it in found:
            images.append(
                Image(row, it.name, it.digest, Place("", it.start, it.size, it.digest) if it.digest else None)
            )
        if not found and usual.intersection(sample.members):  # Unlike a stray file, this should have had an image.
            images.append(Image(row, sample.fields["__key__"]))
    names = dict.fromkeys(["__key__", *(name for sample in samples for name in sample.fields)])
    columns = {name: pa.array([sample.fields.get(name) for sample in samples], pa.string()) for name in names}
    return Contents(pa.table(columns), images)


def _samples(file: DataFile, is_wanted: Callable[[str], bool]) -> list[_Sample]:
    samples = []
    latest: dict[str, _Sample] = {}
    for member in _members(file):
        if _IS_HIDDEN(member.name):
            continue
        folder, slash, base = member.name.rpartition("/")
        stem, _, ending = base.partition(".")
        name = folder + slash + stem
        if name not in latest or ending in latest[name].members:
            latest[name] = _Sample(fields={"__key__": name})
            samples.append(latest[name])
        latest[name].members[ending] = replace(member, text=b"") if member.text else member
        for column, value in _fields(file, member, ending).items():
            if is_wanted(column):
                latest[name].fields[column] = _as_text(value)
            elif len(samples) == 1:  # Only its name is of use, in the message about a mistyped column.
                latest[name].fields.setdefault(column, None)
    return samples


def _fields(file: DataFile, member: _Member, ending: str) -> dict[str, Any]:
    if not member.text:
        return {}
    if not ending.lower().endswith("json"):
        return {ending: member.text.decode(errors="replace")}
    try:
        found = json.loads(member.text)
    except (ValueError, RecursionError) as error:
        raise LookalikeError(
            redact(f"{member.name} in {file.location} isn't JSON ({error}). Write it again.")
        ) from None
    return found if isinstance(found, dict) else {ending: found}


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, float):  # As in a table: pandas turns whole numbers into these when one is missing.
        return None if value != value else str(value).removesuffix(".0")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON can hold half of a character.


def _members(file: DataFile) -> Iterator[_Member]:
    """Its files. Blocks of zeros are passed over, so that tars which were joined end to end are read whole."""
    seen: dict[str, _Member] = {}
    extended: dict[bytes, bytes] = {}
    header = b""
    with closing(_Stream(file)) as stream:
        while stream.position < file.size:
            if (header := stream.read(_BLOCK)) == _ZEROS:
                continue
            kind, size = _kind_and_size(header, extended, stream)
            if kind == _PAX:
                extended.update(_PAX_RECORD.findall(stream.read(size)))
            elif kind in (_LONG_NAME, _LONG_LINK):
                extended[b"path" if kind == _LONG_NAME else b"linkpath"] = stream.read(size).rstrip(b"\0")
            else:
                folder = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
                name = _text(extended.get(b"path") or header[:100])
                name = (f"{folder}/{name}" if folder and b"path" not in extended else name).removeprefix("./")
                member = _read_member(name, size, stream)
                if kind in (_HARD_LINK, _LINK):
                    target = _text(extended.get(b"linkpath") or header[157:257]).removeprefix("./")
                    original = seen.get(target) if kind == _HARD_LINK else None
                    yield replace(original, name=name) if original else replace(member, digest=None)
                elif kind == _FILE:
                    seen[name] = member
                    yield member
                extended = {}
            stream.read(-size % _BLOCK)
        if header != _ZEROS:
            raise stream.damaged("it has no end marker")


def _kind_and_size(header: bytes, extended: dict[bytes, bytes], stream: _Stream) -> tuple[bytes, int]:
    try:
        # The checksum counts its own eight bytes as spaces.
        if int(header[148:156].strip(b"\0 "), 8) != sum(header.translate(None, b"\0")) - sum(header[148:156]) + 256:
            raise ValueError
        digits = header[124:136]
        size = int.from_bytes(digits[1:]) if digits[0] == 0x80 else int(digits.strip(b"\0 ") or b"0", 8)
        size = int(extended.get(b"size", size))
        if size < 0 or (size > _MOST_TEXT_BYTES and header[156:157] in (_PAX, _LONG_NAME, _LONG_LINK)):
            raise ValueError
    except ValueError:
        raise stream.damaged(f"there is no tar header at byte {stream.position - _BLOCK:,}") from None
    return header[156:157].replace(b"\0", _FILE), size


def _read_member(name: str, size: int, stream: _Stream) -> _Member:
    start = stream.position
    is_text = size <= _MOST_TEXT_BYTES and _TEXT.search(name)
    head = stream.read(size if is_text else min(size, 16))
    digest = xxh3_128(head)
    for chunk in stream.chunks(size - len(head)):
        digest.update(chunk)
    is_image = not is_text and bool(_IMAGE.search(name) or (IMAGE_BYTES.match(head) and not _IS_OTHER(name)))
    return _Member(name, start, size, digest.hexdigest(), head if is_text else b"", is_image)


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="backslashreplace")


class _Stream:
    """A file from start to end, in large requests that run ahead of the reader."""

    def __init__(self, file: DataFile) -> None:
        def piece(start: int) -> bytes:
            end = min(start + _REQUEST_BYTES, file.size)
            return retried(file.location, lambda: read_range(file.location, start, end))

        self._location = file.location
        self._pieces: Any = read_ahead(piece, range(0, file.size, _REQUEST_BYTES), _REQUESTS)
        self._piece, self._at = b"", 0
        self.position = 0

    def read(self, size: int) -> bytes:
        if self._at + size > len(self._piece):
            return b"".join(self.chunks(size))
        self._at += size
        self.position += size
        return self._piece[self._at - size : self._at]

    def chunks(self, size: int) -> Iterator[memoryview]:
        while size:
            if self._at == len(self._piece):
                self._piece, self._at = next(self._pieces, b""), 0
            if not (chunk := memoryview(self._piece)[self._at : self._at + size]):
                raise self.damaged("it ends early")
            self._at += len(chunk)
            self.position += len(chunk)
            size -= len(chunk)
            yield chunk

    def damaged(self, why: str) -> LookalikeError:
        return LookalikeError(
            f"{redact(self._location)} is not a whole tar: {why}. Wait until it is written, or write it again."
        )

    def close(self) -> None:
        self._pieces.close()
