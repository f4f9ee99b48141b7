"""Change tokens, sizes and times of files, with no request per image."""

import errno
import os
import stat
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pyarrow as pa

from lookalike.io import s3, sql
from lookalike.io.backend import Entry
from lookalike.io.locations import URL, is_s3
from lookalike.io.storage import backend_for

# Name, token, size, modified (in microseconds), problem.
Found = tuple[str, str | None, int | None, int | None, str | None]
FOUND = pa.schema(
    [
        ("name", pa.string()),
        ("token", pa.string()),
        ("size", pa.int64()),
        ("modified", pa.timestamp("us", "UTC")),
        ("problem", pa.string()),
    ]
)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_KEYS_PER_JOB = 2_000


def as_table(rows: list[Found]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=FOUND) if rows else FOUND.empty_table()


def from_entry(name: str, entry: Entry) -> Found:
    return name, entry.token, entry.size, round(entry.modified.timestamp() * 1e6), None


def stat_file(name: str, path: str) -> Found:
    try:
        found = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except (OSError, ValueError) as error:
        if not isinstance(error, OSError) or error.errno in _ABSENT:
            return name, None, None, None, "not found"
        # It may well be there: reading it says what is wrong, and the item keeps its earlier vector.
        return name, "unreadable", None, None, None
    if not stat.S_ISREG(found.st_mode):
        return name, None, None, None, "not a file"
    return name, f"{found.st_size}-{found.st_mtime_ns}", found.st_size, found.st_mtime_ns // 1000, None


def look_up(db: sql.Connection, addresses: str) -> Iterator[pa.Table]:
    """What is known of the files that a query's `address` column names. A missing remote file has no row."""
    is_url = f"regexp_matches(address, '{URL}')"
    for batch in sql.batches(db, f"SELECT DISTINCT address FROM ({addresses}) WHERE NOT {is_url}"):
        yield as_table([stat_file(path, path) for path in batch.column(0).to_pylist()])
    # Only S3 can list from a given key on. Elsewhere each folder that holds an image is listed, once.
    group = (
        "if(regexp_matches(address, '^s3a?://'), split_part(address, '/', 3), regexp_replace(address, '/[^/]*$', ''))"
    )
    is_remote_file = f"{is_url} AND NOT regexp_matches(address, '^s3a?://(/|[^/]*$)')"
    query = f"SELECT DISTINCT {group} AS place, address FROM ({addresses}) WHERE {is_remote_file} ORDER BY ALL"
    pool = ThreadPoolExecutor(16)
    try:
        for batch in sql.batches(db, query):
            jobs = []
            for _, rows in groupby(zip(*batch.to_pydict().values(), strict=True), lambda row: (row[0], row[1][:4])):
                wanted = [address for _, address in rows]
                step, find = (_KEYS_PER_JOB, _in_bucket) if is_s3(wanted[0]) else (len(wanted), _in_folder)
                jobs += [pool.submit(find, wanted[at : at + step]) for at in range(0, len(wanted), step)]
            yield as_table([row for job in jobs for row in job.result()])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _in_bucket(addresses: list[str]) -> list[Found]:
    """These sorted addresses, from the folder that they share or, where a role may not list that, those below it."""
    prefix = addresses[0].rpartition("/")[0] + "/"
    while not addresses[-1].startswith(prefix):
        prefix = prefix[:-1].rpartition("/")[0] + "/"
    try:
        return _in_pages(prefix, addresses)
    except PermissionError:
        if not all("/" in address.removeprefix(prefix) for address in addresses):
            raise
    folders = groupby(addresses, lambda address: address.removeprefix(prefix).partition("/")[0])
    return [row for _, inside in folders for row in _in_bucket(list(inside))]


def _in_pages(prefix: str, addresses: list[str]) -> list[Found]:
    """List only the pages that hold these sorted addresses, jumping over the keys between them."""
    names = [address.removeprefix(prefix) for address in addresses]
    wanted = set(names)
    client = s3.connect()
    found = []
    done = 0
    last = ""
    while done < len(names):
        entries, end = client.page(prefix, after=max(last, names[done][:-1]))
        found += [from_entry(prefix + entry.name, entry) for entry in entries if entry.name in wanted]
        if end is None:
            break
        done = bisect_right(names, end)
        last = end
    return found


def _in_folder(addresses: list[str]) -> list[Found]:
    folder = addresses[0].rpartition("/")[0] + "/"
    wanted = set(addresses)
    found = (from_entry(folder + entry.name, entry) for entry in backend_for(folder).walk(folder, recursive=False))
    return [row for row in found if row[0] in wanted]
