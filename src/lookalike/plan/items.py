"""Accounting for every listed item: it has a vector, or it is rejected with a reason."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.catalogue.listing import Listing, addresses_of
from lookalike.embedding.options import EmbedOptions
from lookalike.io.sql import identifier, parquet
from lookalike.io.tables import read_table
from lookalike.io.workspace import Workspace
from lookalike.plan.empty import nothing_to_index
from lookalike.plan.ledger import Ledger
from lookalike.plan.shards import FAILURE_SCHEMA
from lookalike.plan.vectors import StoredVectors
from lookalike.records.manifest import ITEMS_FILE, REJECTED_FILE, Manifest
from lookalike.records.model import ModelInfo
from lookalike.store.hashes import HASH_TYPE, from_arrow, keys_of
from lookalike.store.item_table import ItemTable
from lookalike.store.masking import mask_items
from lookalike.store.parts import PartGoneError
from lookalike.store.takedowns import REASON as TAKEN_DOWN

_GROUP_ROWS = 65536

# A failed fetch leaves a live item its earlier vector, unless the source says that the image is gone. One that is not
# live gets none, or an outage would bring back images that were taken down. Where a secret was left out of the URI, it
# may have been what named the image, so the id must be live too.
_IMAGE_OUTCOMES = f"""
    SELECT listed.*, sources.hash AS content_hash,
        CASE WHEN listed.problem IS NULL AND (
            CASE WHEN failed.uri IS NULL THEN sources.current OR sources.token IS NULL
            ELSE NOT failed.gone AND (listed.address IS NULL OR listed.id IN (SELECT id FROM live_failed)) END
        ) THEN sources.place END AS _place,
        if(sources.reason = '{TAKEN_DOWN}', sources.reason, coalesce(listed.problem, failed.reason, sources.reason))
            AS _reason,
        failed.uri IS NOT NULL AS _stale
    FROM listed LEFT JOIN sources USING (uri) LEFT JOIN failed USING (uri)
"""
_SUPPLIED_OUTCOMES = """
    SELECT listed.*, listed.hash AS content_hash, CASE WHEN listed.problem IS NULL THEN contents.place END AS _place,
        coalesce(listed.problem, contents.reason) AS _reason, false AS _stale
    FROM listed LEFT JOIN contents USING (hash)
"""


@dataclass(frozen=True)
class Items:
    listing: Listing
    model: ModelInfo | None
    options: EmbedOptions
    """How this process may read its images again."""
    folder: Path
    """Holds `items.parquet`, whose row i has vector i, and `rejected.parquet`."""
    vectors: StoredVectors
    stale: int
    """Items that could not be fetched, and keep their earlier vector."""
    digest: str
    generation: str | None
    products: int
    photos: int

    @property
    def count(self) -> int:
        return self.vectors.count

    @property
    def rejected(self) -> int:
        return self.listing.count - self.count

    def table(self, *columns: str) -> pa.Table:
        return pq.read_table(self.folder / ITEMS_FILE, columns=list(columns))

    def take(self, rows: NDArray[np.int64]) -> pa.Table:
        return ItemTable(self.folder / ITEMS_FILE).take(rows)

    def addresses(self, ids: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        """Where to fetch the items with these ids. Addresses may carry credentials, so only the listing has them."""
        wanted = pc.field("id").isin(pa.array(ids.to_pylist(), pa.string()))
        found = pq.read_table(self.listing.path, columns=["id", "address", "uri"], filters=wanted)
        return addresses_of(found).take(pc.index_in(ids, found["id"].combine_chunks()))


def collect_items(ledger: Ledger, listing: Listing, model: ModelInfo | None, failures: Sequence[str] = ()) -> Items:
    """Join the listing with the store, once its pending images have been embedded or are among the `failures`."""
    folder = ledger.workspace.scratch()
    directory = ledger.workspace.scratch() / "directory.npy"
    with ledger.joined(listing) as db:
        failed = list(map(read_table, failures))
        db.register("failures", pa.concat_tables([FAILURE_SCHEMA.empty_table(), *failed]))
        live_items = ledger.snapshot.live_file(ITEMS_FILE) if failed else None
        live = parquet([live_items]) if live_items else "(SELECT uri, uri AS id FROM failures LIMIT 0)"
        db.execute(f"""
            CREATE TEMP TABLE live_failed AS SELECT id, uri FROM {live} SEMI JOIN failures USING (uri);
            CREATE TEMP TABLE failed AS
            SELECT uri, reason, gone OR uri NOT IN (SELECT uri FROM live_failed) AS gone FROM failures
        """)
        db.execute("CREATE TEMP VIEW outcomes AS" + (_IMAGE_OUTCOMES if model else _SUPPLIED_OUTCOMES))
        count, stale, digest = _write(db, listing, folder, directory)
        products, photos = count_different(db, folder / ITEMS_FILE)
    dim = model.dim if model else listing.dim or 0
    head_of = model if model and model.fingerprint != model.backbone else None
    store, backbone = ledger.snapshot.store, ledger.parts.backbone
    vectors = StoredVectors(store, backbone, tuple(ledger.names), str(directory), count, dim, head_of)
    options = ledger.options(listing)
    return Items(listing, model, options, folder, vectors, stale, digest, ledger.generation, products, photos)


def count_different(db: duckdb.DuckDBPyConnection, items: Path) -> tuple[int, int]:
    """How many products and photos the items have between them."""
    query = f"""SELECT count(DISTINCT hash(label)) FILTER (label IS NOT NULL), count(DISTINCT hash(content_hash))
        FROM {parquet([items])}"""
    return db.sql(query).fetchall()[0]


def require_items(items: Items, live: Manifest | None, workspace: Workspace) -> None:
    if not items.count:
        first = next(pq.ParquetFile(items.folder / REJECTED_FILE).iter_batches(1)).to_pylist()[0]
        why = f"All {items.rejected:,} items were rejected, so there is nothing to index."
        raise nothing_to_index(live, workspace, f"{why} The first is {first['id']}: {first['reason']}.", items.rejected)


def _write(db: duckdb.DuckDBPyConnection, listing: Listing, folder: Path, directory: Path) -> tuple[int, int, str]:
    """Write both tables and the vectors' directory in one pass. Returns the count, the stale count and the digest."""
    described = ", ".join(["id", "uri", "label", "category", *map(identifier, listing.kept)])
    # Items are put in the order of their vectors, so that any run of rows is a run of parts.
    # The outer hash mixes the columns' bits, so that swapping two items' labels changes the sum. Should a DuckDB
    # release hash differently, one night publishes a version that it need not have.
    batches = db.sql(f"""
        SELECT {described}, content_hash, _place, _reason, _stale,
            hash(CASE WHEN _place IS NULL THEN hash(id, uri) ELSE hash({described}, content_hash) END) AS _digest
        FROM outcomes ORDER BY _place NULLS LAST, id
    """).to_arrow_reader(_GROUP_ROWS)
    schema = pa.schema([*list(batches.schema)[:-5], ("content_hash", HASH_TYPE)])
    rejected_schema = pa.schema({"id": pa.string(), "uri": pa.string(), "reason": pa.string(), "label": pa.string()})
    places = np.empty((2, listing.count), np.uint64)
    count = stale = digest = 0
    with (
        pq.ParquetWriter(folder / ITEMS_FILE, schema, compression="zstd", use_dictionary=schema.names[2:-1]) as items,
        pq.ParquetWriter(folder / REJECTED_FILE, rejected_schema, compression="zstd") as rejected,
    ):
        for batch in batches:
            digest += int(batch["_digest"].to_numpy().sum())  # A sum, so that the order of the rows doesn't count.
            placed = len(batch) - batch["_place"].null_count
            good, bad = batch[:placed], batch[placed:]
            if bad["_reason"].null_count:
                raise PartGoneError("Vector parts were compacted or damaged during this run. Run it again.")
            if len(good):
                good_items = good.select(schema.names).cast(schema)
                items.write_batch(good_items)
                places[0, count : count + placed] = good["_place"].to_numpy()
                places[1, count : count + placed] = keys_of(from_arrow(good_items["content_hash"]))
                count, stale = count + placed, stale + good["_stale"].true_count
            if len(bad):
                reasons = pa.table([bad["id"], bad["uri"], bad["_reason"], bad["label"]], rejected_schema)
                rejected.write_table(mask_items(reasons, pc.equal(reasons["reason"], TAKEN_DOWN)))
    np.save(directory, places[:, :count])
    return count, stale, hashlib.sha256(repr((digest % 2**64, listing.kept)).encode()).hexdigest()[:32]
