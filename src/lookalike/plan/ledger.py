"""What the store knows about each source in a listing: the join behind both the plan and the items."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from lookalike.catalogue.listing import Listing
from lookalike.embedding.options import EmbedOptions
from lookalike.images.decoding import decoder_version
from lookalike.io import sql
from lookalike.io.fetch import FetchOptions
from lookalike.io.workspace import Workspace
from lookalike.plan import blocking
from lookalike.records.model import ModelInfo
from lookalike.settings import Settings
from lookalike.store import parts, takedowns
from lookalike.store.hashes import HashSet, from_arrow
from lookalike.store.key_table import load_keys
from lookalike.store.snapshot import Snapshot
from lookalike.store.store import Store

_CONTENTS = f"""
    SELECT hash, min(place) FILTER (has_vector) AS place,
        any_value(reason) FILTER (decoder = getvariable('decoder')) AS reason
    FROM stored ANTI JOIN blocked USING (hash) GROUP BY hash
    UNION ALL SELECT hash, NULL, '{takedowns.REASON}' FROM blocked
"""
# `current` marks a sighting under today's change token. Without one, the latest sighting stands in, which is what
# lets an item keep its earlier vector, and gives a URL the token to ask its server about.
_SOURCES = """
    WITH wanted AS (
        SELECT uri, any_value(address) AS address, max(token) AS token, max(size) AS size
        FROM listed WHERE problem IS NULL GROUP BY uri
    ), sighted AS (
        SELECT uri, arg_max(
            {'hash': stored.hash, 'token': stored.token},
            (coalesce(stored.token = wanted.token, false), stored.seen)
        ) AS last
        FROM wanted JOIN sightings AS stored USING (uri) GROUP BY uri
    )
    SELECT wanted.*, last.hash AS hash, last.token AS last_token, coalesce(last.token = wanted.token, false) AS current,
        contents.place, contents.reason
    FROM wanted LEFT JOIN sighted USING (uri) LEFT JOIN contents ON contents.hash = last.hash
"""


class Ledger:
    """The keys of one backbone's parts, each read once."""

    def __init__(self, books: Ledgers, backbone: str) -> None:
        self.workspace, self.snapshot, self._options = books.workspace, books.snapshot, books.options
        self.parts = self.snapshot.store.vectors(backbone)
        self._is_supplied = backbone.startswith(parts.SUPPLIED)
        self.decoder = "supplied" if self._is_supplied else decoder_version(self._options.max_pixels)
        """A failure is remembered only while this stays the same."""
        self.generation = self.snapshot.store.doubts(backbone).generation()
        self.names: list[str] = []
        self.added: list[str] = []
        """The parts that this attempt wrote."""
        self._db = self.workspace.connect()
        blocking.load_blocked(self._db, self.snapshot.taken_down)
        entries = [entry for entry in self.parts.entries() if entry.name not in books.ignored]
        live = self.snapshot.live if books.scrubs else None
        self._load([entry.name for entry in entries], parts.to_read_whole(entries, live.created if live else None))

    def add(self, names: Sequence[str]) -> None:
        """Take in parts that were written since. Safe to repeat."""
        if new := [name for name in names if name not in self.added]:
            self._load(new, ())
            self.added += new

    def hashes(self) -> HashSet:
        """The contents that need not be stored again."""
        known = self._db.sql(f"SELECT hash FROM stored WHERE has_vector OR {self._is_supplied} UNION ALL FROM blocked")
        return HashSet(from_arrow(known.to_arrow_table()["hash"]))

    def options(self, listing: Listing) -> EmbedOptions:
        return self._options.allowing(listing.allow)

    @contextmanager
    def joined(self, listing: Listing) -> Iterator[sql.Connection]:
        """A connection with `listed`, `contents` (by hash) and, for images, `sources` (by URI). Make TEMP tables."""
        with self._db.cursor() as db:
            if self.snapshot.taken_down and not self._is_supplied:
                blocking.view_listing(db, self.snapshot.store, listing)
            else:
                db.execute(f"CREATE TEMP VIEW listed AS FROM {sql.parquet([listing.path])}")
                db.execute("CREATE TEMP VIEW sightings AS FROM stored")
            db.execute("SET VARIABLE decoder = ?", [self.decoder])
            db.execute("CREATE TEMP VIEW contents AS" + _CONTENTS)
            if not self._is_supplied:
                db.execute("CREATE TEMP VIEW sources AS" + _SOURCES)
            yield db

    def close(self) -> None:
        self._db.close()

    def _load(self, names: list[str], whole: Collection[str]) -> None:
        columns = ["hash", "has_vector", "reason", "decoder"] if self._is_supplied else parts.KEY_SCHEMA.names
        for name in load_keys(self._db, self.parts, names, columns, first=len(self.names), whole=whole):
            self.snapshot.damage.append(f"The vector part {name} was damaged, and is set aside.")
        self.names += names


class Ledgers:
    """An attempt's ledgers, one for each backbone, each loaded when it is first asked for."""

    def __init__(self, workspace: Workspace, snapshot: Snapshot, options: EmbedOptions) -> None:
        self.workspace, self.snapshot, self.options = workspace, snapshot, options
        self.scrubs = False
        """Whether loading a ledger also checks some parts whole."""
        self.ignored: set[str] = set()
        """Parts that a dry run of --re-embed plans without."""
        self._open: dict[str, Ledger] = {}

    def of(self, model: ModelInfo | None, dim: int | None = None) -> Ledger:
        """That of the model's backbone, or that of supplied vectors of length `dim`."""
        backbone = model.backbone if model else parts.supplied_space(dim or 0)
        if backbone not in self._open:
            self._open[backbone] = Ledger(self, backbone)
        return self._open[backbone]

    def close(self) -> None:
        """Free their memory."""
        while self._open:
            self._open.popitem()[1].close()


@contextmanager
def open_ledgers(settings: Settings, store: Store) -> Iterator[Ledgers]:
    """A new workspace, a snapshot of `store`, and the ledgers that lie between them."""
    fetch = FetchOptions(
        max_bytes=int(settings.max_image_bytes or FetchOptions.max_bytes),
        timeout_s=settings.read_timeout_s,
        concurrency=settings.read_concurrency,
        user_agent=settings.user_agent,
    )
    options = EmbedOptions(
        settings.local_device, settings.loaders, fetch=fetch, precision=settings.precision, nvjpeg=settings.nvjpeg
    )
    options = replace(options, max_pixels=settings.max_image_pixels or options.max_pixels)
    with (
        Workspace(settings.memory) as workspace,
        Snapshot(
            store, workspace.scratch(), single_writer=settings.single_writer, may_lack_live="hold" in settings.accept
        ) as snapshot,
        closing(Ledgers(workspace, snapshot, options)) as ledgers,
    ):
        yield ledgers
