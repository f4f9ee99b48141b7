"""Which files of a folder make up a data set: its Parquet parts, or its tars."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from lookalike.catalogue import tokens
from lookalike.catalogue.folder import IMAGE_BYTES, NOT_IMAGE
from lookalike.catalogue.lake_tables import refuse_old_rows
from lookalike.errors import UsageError
from lookalike.io import sql
from lookalike.io.locations import is_http, is_local, join, public_uri, redact
from lookalike.io.packed import checksum, read_range
from lookalike.io.retry import retried
from lookalike.io.threads import read_ahead
from lookalike.progress import log

_PARQUET = r"(?i)\.(parquet|parq|pq)(\.(gz|gzip|snappy|zstd|lz4|brotli))?$"
_TAR = r"(?i)\.tar$"
_COMPRESSED_TAR = r"(?i)\.(tgz|tar\.(gz|bz2|xz|zst))$"
# As in Spark, a leading underscore marks what is not data, unless it begins the name of a partition's column.
_NOT_DATA = r"(^|/)_[^/=]*(/|$)"
_WRITERS_OWN = r"(^|/)_(temporary|delta_log|change_data)/"
_UNNAMED = f"coalesce(size, 1) > 0 AND NOT regexp_matches(name, '{NOT_IMAGE}|{_PARQUET}')"
_FEW_IMAGES = 20
_OUTWEIGHS = 4
_GLIMPSES, _READERS = 4, 16
_MAGIC = b"PAR1"


@dataclass(frozen=True)
class DataFile:
    location: str
    token: str
    size: int
    modified: datetime

    @property
    def is_tar(self) -> bool:
        return is_tar(self.location)

    @property
    def version(self) -> str:
        """Differs from file to file, and changes with each."""
        return checksum(f"{public_uri(self.location)} {self.token}".encode())


def is_tar(location: str) -> bool:
    if re.search(_COMPRESSED_TAR, location):
        raise UsageError(
            f"{redact(location)} is a compressed tar, in which an image can't be read by itself. "
            "Unpack it, or decompress it to a plain .tar."
        )
    return bool(re.search(_TAR, location))


def is_data_file(location: str) -> bool:
    """Whether it is a tar or Parquet that can be read in pieces."""
    if is_http(location) and is_tar(location.partition("?")[0]):
        raise UsageError(f"A tar is read from a disk or a bucket, not from the web. Copy {redact(location)} to one.")
    is_parquet = bool(re.search(_PARQUET, location)) and not location.endswith(".gz")
    return not is_http(location) and (is_tar(location) or is_parquet)


def choose(db: sql.Connection, root: str) -> list[str]:
    """The data files among those that `folder.scan` found. A folder with images has none: they are its items."""
    images, image_bytes = db.sql("SELECT count(*), sum(size) FROM files WHERE is_named_image").fetchall()[0]

    def named(condition: str, limit: str = "") -> list[str]:
        condition += f" AND NOT regexp_matches(name, '{_NOT_DATA}')"
        found = db.sql(f"SELECT name FROM files WHERE {condition} ORDER BY name {limit}")
        return [join(root, name) for (name,) in found.fetchall()]

    tables, tars = (named(f"regexp_matches(name, '{pattern}')") for pattern in (_PARQUET, _TAR))
    if images:
        if images <= _FEW_IMAGES and (tables or tars):
            _refuse_if_outweighed(root, images, image_bytes or 0, describe(db, [*tars, *tables]))
        return []
    # Hive, Trino and Athena give their files no extension. Nor do some buckets of images, where a glance has to do.
    glimpses = list(read_ahead(_glimpse, named(_UNNAMED, f"LIMIT {_GLIMPSES}"), _GLIMPSES))
    if any(map(IMAGE_BYTES.match, glimpses)):
        tars = []
    elif tables or any(start.startswith(_MAGIC) for start in glimpses):
        others = named(_UNNAMED)
        starts = read_ahead(_start, others, _READERS)
        tables += [other for other, start in zip(others, starts, strict=True) if start.startswith(_MAGIC)]
    # Beside each tar, img2dataset writes a table of what the tar holds.
    stems = {tar.rpartition(".")[0] for tar in tars}
    if tars and (not tables or any(table.rpartition(".")[0] in stems for table in tables)):
        return tars
    if tables:
        refuse_old_rows(db, root)
        if tars:
            log.warning(
                "%s holds Parquet, so its tars, such as %s, are skipped. To index those, give them their own folder.",
                *map(redact, (root, tars[0])),
            )
    else:
        for archive in named(f"regexp_matches(name, '{_COMPRESSED_TAR}') AND NOT EXISTS (FROM files WHERE is_image)"):
            is_tar(archive)
    return sorted(tables)


def _refuse_if_outweighed(root: str, images: int, image_bytes: int, files: list[DataFile]) -> None:
    """A data set often has a preview or a logo beside it, and a few photos may have a table or an archive."""
    if sum(file.size for file in files) > _OUTWEIGHS * image_bytes:
        raise UsageError(
            f"{redact(root)} holds {images} loose images and much larger data files, such as "
            f"{redact(files[0].location)}, so either could be the catalogue. Give the one that you mean its own folder."
        )


def count_others(db: sql.Connection, root: str, chosen: list[str]) -> int:
    """How many of the folder's files are neither the `chosen` nor written beside one to describe it."""
    names = [location.removeprefix(join(root, "")) for location in chosen]
    others = f"""
        SELECT count(*) FROM files WHERE NOT regexp_matches(name, '{_WRITERS_OWN}')
            AND (regexp_matches(name, '{_PARQUET}|{_TAR}') OR NOT regexp_matches(name, '{_NOT_DATA}'))
            AND stem(regexp_replace(name, '_stats\\.json$', '.json')) NOT IN (SELECT stem(unnest(?::VARCHAR[])))
    """
    return db.execute(others, [names]).fetchall()[0][0]


def describe(db: sql.Connection, locations: list[str]) -> list[DataFile]:
    """In the order given."""
    db.execute("CREATE OR REPLACE TABLE data_files AS SELECT unnest(?::VARCHAR[]) AS address", [locations])
    files = {}
    for found in tokens.look_up(db, "FROM data_files"):
        for name, token, size, modified, _ in zip(*found.to_pydict().values(), strict=True):
            if size is not None:
                # A tar is padded, so one that is copied with a fixed time can change in neither size nor time.
                changed = Path(name).stat().st_ctime_ns if is_local(name) else ""
                files[name] = DataFile(name, f"{token}-{changed}", size, modified)
    if missing := [location for location in locations if location not in files]:
        raise FileNotFoundError(f"{missing[0]} is not there")
    return [files[location] for location in locations]


def _start(location: str) -> bytes:
    if is_local(location) and not Path(location).is_file():
        return b""
    return retried(location, lambda: read_range(location, 0, 16))


def _glimpse(location: str) -> bytes:
    try:
        return _start(location)
    except PermissionError, FileNotFoundError:  # If it is an image, it will be rejected as any other is.
        return b""
