"""Shoppers' photos: which of them a run takes, and which products they call for. None of them is ever stored."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.catalogue.listing import Listing, addresses_of
from lookalike.errors import UsageError
from lookalike.io.locations import absolute
from lookalike.io.sql import BATCH_ROWS
from lookalike.plan.ledger import Ledgers
from lookalike.plan.queries import list_query_items
from lookalike.progress import counted, log
from lookalike.quality.evaluating import encode
from lookalike.quality.products import products_named, products_of
from lookalike.search import open_source
from lookalike.settings import Settings
from lookalike.training.examples import PHOTO_SCHEMA

_CANDIDATES = 3


@dataclass(frozen=True)
class Photos:
    table: pa.Table = field(default_factory=PHOTO_SCHEMA.empty_table)
    """`address`, and as `label` the product that the photo is known to show."""
    allow: tuple[str, ...] = ()
    candidates: pa.Table = field(default_factory=PHOTO_SCHEMA.empty_table)
    """Products that an unlabelled photo may show, a row for each."""

    @property
    def products(self) -> pa.Array:
        """Those to train on first, in order."""
        return pc.unique(pa.concat_tables([self.table, self.candidates])["label"]).drop_null()

    def within(self, products: pa.Array) -> "Photos":
        """Without the photos that show, or may show, any other product."""
        every = pa.concat_tables([self.table, self.candidates])
        outside = every.filter(pc.field("label").is_valid() & ~pc.field("label").isin(products))[
            "address"
        ].combine_chunks()
        return replace(self, table=self.table.filter(~pc.field("address").isin(outside)))


def choose_photos(ledgers: Ledgers, settings: Settings, catalogue: Listing, most: int) -> Photos:
    """At most `most` of `--photos`: the labelled ones first, evenly over their products, however skewed the log is.

    A photo's label is a label of the catalogue's, or else an item's id.
    """
    if not settings.photos:
        return Photos()
    listing = list_query_items(ledgers, absolute(settings.photos), settings)
    if listing.dim:
        raise UsageError("Expected images in --photos, found vectors.")
    listed = pq.read_table(listing.path, columns=["id", "uri", "address", "label", "problem"])
    if listing.mapping and "label" not in listing.mapping and not settings.labels:  # A table must ask for folders.
        listed = listed.set_column(3, "label", pa.nulls(len(listed), pa.string()))
    photos = listed.filter(pc.field("problem").is_null())
    if unusable := len(listed) - len(photos):
        why = f"{counted(unusable, 'row')} of --photos can't be used ({listed['problem'].drop_null()[0]})."
        if not len(photos):
            raise UsageError(f"{why} That is all of them.")
        log.warning("%s", why)
    items = pq.read_table(catalogue.path, columns=["id", "uri", "label"])
    _check_apart(photos, items)
    photos = _with_products(photos, items, by_column="label" in listing.mapping and not settings.labels)
    with ledgers.workspace.connect() as db:
        db.register("photos", photos.append_column("location", addresses_of(photos)))
        table = db.sql(f"""
            SELECT location AS address, product AS label
            FROM (SELECT *, md5(id || '{settings.seed}') AS lot FROM photos)
            ORDER BY product IS NULL, row_number() OVER (PARTITION BY product ORDER BY lot), lot LIMIT {most}
        """).to_arrow_table(BATCH_ROWS)
    return Photos(table.cast(PHOTO_SCHEMA), listing.allow)


def _check_apart(photos: pa.Table, items: pa.Table) -> None:
    """A log may hold the odd catalogue photo. If most of it is listed, it lies inside the catalogue's folder."""
    is_item = pc.is_in(photos["uri"], items["uri"].filter(pc.is_in(items["uri"], photos["uri"])))
    if 2 * len(listed := photos["uri"].filter(is_item)) > len(photos):
        raise UsageError(
            f"{len(listed):,} of the {len(photos):,} --photos, such as {listed[0]}, are items of the catalogue, so "
            "they would be indexed and shown. Move them out of it."
        )


def _with_products(photos: pa.Table, items: pa.Table, *, by_column: bool) -> pa.Table:
    """Add `product`, and leave out the photos of unknown ones."""
    photos = photos.append_column("product", products_named(photos["label"], items))
    is_unknown = pc.field("label").is_valid() & pc.field("product").is_null()
    if not len(unknown := photos.filter(is_unknown)):
        return photos
    example = repr(unknown["label"][0].as_py()[:80])
    if photos["product"].null_count < len(photos):
        count = counted(len(unknown), "photo")
        log.warning("Left out %s of --photos whose label, such as %s, is not in the catalogue.", count, example)
        return photos.filter(~is_unknown)
    if by_column:
        raise UsageError(
            f"No label of --photos, such as {example}, is a label or an id of the catalogue. "
            "Correct them, or leave them blank to have them guessed."
        )
    # A log's folders are more often dates than products.
    log.info("No folder of --photos, such as %s, is named for a product, so their labels are guessed.", example)
    return photos


def with_candidates(photos: Photos, ledgers: Ledgers) -> Photos:
    """Ask the live index about each unlabelled photo.

    A run that trains on a sample of the products would otherwise take most photos for the wrong one.
    """
    snapshot = ledgers.snapshot
    if not (snapshot.live and snapshot.live.model):
        raise UsageError(
            "Only a part of this catalogue is trained on, so the live index must say which products the unlabelled "
            "--photos may show, and there is none. Run `lookalike reindex` first."
        )
    searcher = open_source(snapshot.store.location, snapshot.live.version)
    unlabelled = photos.table.filter(pc.field("label").is_null())
    found = encode(searcher.model_folder, unlabelled, ledgers.options.allowing(photos.allow))[0]
    rows = searcher.index.search(found.vectors(np.arange(len(found.keys))), _CANDIDATES)[1]
    items = searcher.table.take(rows[rows >= 0])
    columns = [found.table["address"].take(np.nonzero(rows >= 0)[0]), products_of(items)]
    return replace(photos, candidates=pa.table(columns, schema=PHOTO_SCHEMA))
