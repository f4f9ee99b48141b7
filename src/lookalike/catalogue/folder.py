"""The items of a folder or prefix: which of its files are images."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa

from lookalike.catalogue.places import public
from lookalike.catalogue.tokens import FOUND, Found, from_entry, stat_file
from lookalike.errors import UsageError
from lookalike.io import sql
from lookalike.io.local import read_start
from lookalike.io.locations import IMAGE_EXTENSION, is_local, join, redact
from lookalike.io.retry import retried
from lookalike.io.storage import backend_for

# A store and a model are known by a file of theirs, and by one of the things that lie beside it.
_OUR_FOLDERS = {
    "lookalike-store.json": ("inventories/", "models/", "releases/", "vectors/", "versions/"),
    "lookalike.json": ("test-vector.json",),
}
HIDDEN = (
    r"(?i)(^|/)(\.[^/]*|__MACOSX|@eaDir|#recycle|\$RECYCLE\.BIN|lost\+found|Thumbs\.db|desktop\.ini|_SUCCESS)(/|$)"
    r"|(^|/)(_(common_)?metadata|_(started|committed)_\w+|[^/]*_\$folder\$)$"
)
_IMAGE = f"(?i){IMAGE_EXTENSION}$"
NOT_IMAGE = (
    r"(?i)\.(txt|md|rst|json|jsonl|ndjson|xml|csv|tsv|parquet|parq|pq|ya?ml|toml|ini|log|html?|css|js|py|sh|sql|db|sqlite"
    r"|pdf|docx?|xlsx?|pptx?|zip|gz|tar|tgz|7z|rar|mp[34]|m4[av]|mov|avi|mkv|webm|wav|svg|eps|ai|ps[db]|indd|ico"
    r"|cr[23]|nef|arw|dng|raf|orf|rw2|npy|npz|pt|safetensors|faiss|glb|obj|usdz|tmp|part|crdownload|bak|lock"
    r"|md5|sha1|sha256|xmp|aae|thm)$|(^|/)(README|LICEN[CS]E|NOTICE|COPYING|Makefile)$"
)
IMAGE_BYTES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Scan:
    """`query` gives the listing. The view `files` has every file that isn't hidden, by `name`."""

    query: str
    skipped: int


def scan(db: sql.Connection, root: str, exclude: Sequence[str], *, labelled: bool) -> Scan:
    if root in exclude:
        raise UsageError(f"The store can't be the catalogue's own folder, {redact(root)}. Name a folder inside it.")
    odd: dict[str, str] = {}
    if is_local(root):
        found = _walk(root, "", [os.path.realpath(root)], {os.path.realpath(path) for path in exclude}, odd)
    else:
        found = (from_entry(entry.name, entry) for entry in backend_for(root).walk(root))
    sql.load_rows(db, "walked", FOUND, found)
    base = join(root, "")
    inside = [join(prefix, "").removeprefix(base) for prefix in exclude if prefix.startswith(base)]
    ours = list(_our_folders(db))
    db.execute(rf"""
        CREATE MACRO stem(name) AS regexp_replace(name, '\.[^./]*$', '');
        CREATE VIEW shown AS FROM walked WHERE NOT regexp_matches(name, '{HIDDEN}') AND NOT {_below(inside)};
        CREATE VIEW files AS SELECT *, regexp_matches(name, '{_IMAGE}') AS is_named_image,
            NOT regexp_matches(name, '{NOT_IMAGE}') AND (is_named_image OR token IS NOT NULL) AS is_image
        FROM shown WHERE NOT {_below(ours)}
    """)
    # A sidecar is named after its image: a.xmp, or a.jpg.json.
    (skipped,) = db.sql("""
        SELECT count(*) FROM files WHERE NOT is_image AND stem(name) NOT IN (
            SELECT unnest([name, stem(name)]) FROM files WHERE is_image)
    """).fetchall()[0]
    skipped += db.sql(f"SELECT count(*) FROM shown WHERE {_below(ours)}").fetchall()[0][0]
    sql.load_rows(db, "odd", _ODD, odd.items())
    label = "nullif(nfc_normalize(split_part('/' || name, '/', -2)), '')" if labelled else "NULL::VARCHAR"
    address = f"coalesce(url, {sql.literal(base)} || name)"
    query = f"""
        SELECT name AS id, {public(address)} AS uri, nullif({address}, uri) AS address, token, size, modified,
            {label} AS label, NULL::VARCHAR AS category, problem
        FROM files LEFT JOIN odd USING (name) WHERE is_image ORDER BY name
    """
    return Scan(query, skipped)


def _our_folders(db: sql.Connection) -> Iterator[str]:
    for marker, others in _OUR_FOLDERS.items():
        for (name,) in db.sql(f"SELECT name FROM walked WHERE ends_with(name, '/{marker}')").fetchall():
            folder = name.removesuffix(marker)
            if db.sql(f"FROM walked WHERE {_below([folder + other for other in others])} LIMIT 1").fetchall():
                yield folder


def _below(folders: list[str]) -> str:
    return f"({' OR '.join(f'starts_with(name, {sql.literal(folder)})' for folder in folders) or 'false'})"


_ODD = pa.schema([("name", pa.string()), ("url", pa.string())])


def _walk(folder: str, prefix: str, above: list[str], exclude: set[str], odd: dict[str, str]) -> Iterator[Found]:
    """Files below a folder, through links. `above` holds the real paths that led here.

    A file that has neither an image's extension nor an image's first bytes comes without a token.
    `odd` collects URLs for the files whose names aren't UTF-8, which no Arrow string can hold.
    """
    children = retried(folder, lambda: list(os.scandir(folder)))
    is_hidden, is_image, is_other = (re.compile(pattern).search for pattern in (HIDDEN, _IMAGE, NOT_IMAGE))
    for child in children:
        name = prefix + child.name
        if _is_folder(child):
            real = join(above[-1], child.name)
            if child.is_symlink():
                real = os.path.realpath(real)
                if any(Path(path).is_relative_to(real) for path in above):
                    continue
            if real not in exclude and not is_hidden(child.name):
                yield from _walk(child.path, name + "/", [*above, real], exclude, odd)
            continue
        if not name.isascii() and (shown := os.fsencode(name).decode(errors="backslashreplace")) != name:
            name = shown
            odd[name] = "file://" + quote(os.fsencode(child.path))
        if is_image(child.name) or (not is_other(child.name) and _starts_like_an_image(child.path)):
            yield stat_file(name, child.path)
        else:
            yield name, None, None, None, None


def _is_folder(child: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # A link that leads to itself.
        return child.is_dir()
    return False


def _starts_like_an_image(path: str) -> bool:
    try:
        return bool(IMAGE_BYTES.match(read_start(path, 16)))
    except OSError:
        return False
