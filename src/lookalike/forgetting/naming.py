"""From the ids, addresses and files that a user gives to the contents that they mean."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from lookalike.errors import UsageError
from lookalike.forgetting.traces import read_parts
from lookalike.images.decoding import content_hash
from lookalike.io import storage
from lookalike.io.locations import absolute, join, public_uri, redact
from lookalike.io.tables import UNREADABLE, is_among, rows_among
from lookalike.io.threads import read_ahead
from lookalike.records.manifest import CHANGES_FILE, ITEMS_FILE
from lookalike.store.store import Store
from lookalike.store.takedowns import masked
from lookalike.store.versions import Version

Contents = dict[str, bytes]
"""By id or by address."""


@dataclass(frozen=True)
class Request:
    ids: Sequence[str] = ()
    uris: Sequence[str] = ()
    images: Sequence[str] = ()
    version: str | None = None
    """Where to look the ids and addresses up, if not in the live version first."""


@dataclass(frozen=True)
class Photo:
    name: str
    hash: bytes
    other_photos: list[str]
    """For each other photo that has gone by this name, the newest version that has it."""


def find_photos(store: Store, present: Sequence[Version], request: Request) -> list[Photo]:
    """Raises unless every name means something, so that a slip of the keyboard takes nothing down."""
    names = [version.name for version in sorted(present, key=lambda version: version.status != "live")]
    if request.version:
        names = [store.versions.manifest(store.versions.successors().get(request.version, request.version)).version]
    manifests = [version.manifest for version in present if version.manifest]
    if request.images and manifests and not any(manifest.model for manifest in manifests):
        raise UsageError(f"{store} holds supplied vectors, and has never seen their images. Give --id or --uri.")
    photos = [*_named(store, names, request, "id"), *_named(store, names, request, "uri")]
    for location in map(absolute, request.images):
        try:
            photos.append(Photo(public_uri(location), content_hash(storage.read_bytes(location)), []))
        except FileNotFoundError, IsADirectoryError:
            raise UsageError(f"Expected an image at {public_uri(location)}, but found no file.") from None
    return photos


def _named(store: Store, versions: list[str], request: Request, column: str) -> Iterator[Photo]:
    """A name means its photo in the first of these that has it: the live version, an earlier takedown, the other
    versions from the newest on, and the vector parts. So a repeated command means what the first one did.
    """
    # Beside supplied vectors, an address is kept as it was written.
    given = [[redact(id)] for id in request.ids] if column == "id" else list(map(_spellings, request.uris))
    if not (names := [name for spellings in given for name in spellings]):
        return
    held = list(read_ahead(lambda version: _in_version(store, version, column, names), versions, 4))
    sources = held
    if not request.version:
        is_live_first = bool((release := store.releases.latest()) and release.live)
        sources = [*held[:is_live_first], _in_takedowns(store, names), *held[is_live_first:]]
        known = set[str]().union(*sources)
        if column == "uri" and (unknown := {spellings[0] for spellings in given if known.isdisjoint(spellings)}):
            sources.append(_in_parts(store, unknown))
    blocked = store.takedowns.hashes()
    for spellings in given:
        meanings = ((name, source[name]) for source in sources for name in spellings if name in source)
        name, content = next(meanings, (spellings[0], None))
        if content is None:
            raise UsageError(
                f"{request.version or store} has no photo with the {column} {name!r}, so nothing was taken down. "
                "Check it, or give the photo itself as --image."
            )
        others = {
            source[name]: version for version, source in [*zip(versions, held, strict=True)][::-1] if name in source
        }
        yield Photo(name, content, [version for other, version in others.items() if other not in {content, *blocked}])


def _spellings(uri: str) -> list[str]:
    return [public_uri(absolute(uri)), redact(uri)]


def _in_version(store: Store, version: str, column: str, names: list[str]) -> Contents:
    """Its changes have the photos that left with it, whose own versions may have been pruned."""
    contents: Contents = {}
    for table in CHANGES_FILE, ITEMS_FILE:
        with suppress(*UNREADABLE):
            found = rows_among(join(store.versions.folder(version), table), {column: names}, [column, "content_hash"])
            contents |= {row[column]: row["content_hash"] for row in found.drop_null().to_pylist()}
    return contents


def _in_takedowns(store: Store, names: list[str]) -> Contents:
    return {name: bytes.fromhex(takedown.hash) for name, takedown in store.takedowns.named(names).items()}


def _in_parts(store: Store, uris: set[str]) -> Contents:
    """Held-out queries and what a backfill read are in no version."""
    wanted = {*uris, *map(masked, uris)}
    found = read_parts(store, ["uri", "hash", "seen"], lambda rows: is_among(rows["uri"], wanted))
    if not found:
        return {}
    seen = pa.concat_tables(found.values()).sort_by("seen").to_pylist()
    latest = {masked(row["uri"]): row["hash"] for row in seen}
    return {uri: latest[masked(uri)] for uri in uris if masked(uri) in latest}
