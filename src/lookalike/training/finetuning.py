"""Fine-tuning a store's model: which images it learns from, and storing what comes of it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.catalogue.listing import Listing, addresses_of
from lookalike.errors import LookalikeError, UsageError
from lookalike.index.vectors import gather
from lookalike.io.sql import BATCH_ROWS, parquet
from lookalike.plan.choosing import choose_model
from lookalike.plan.items import Items
from lookalike.plan.ledger import Ledgers
from lookalike.plan.listing import list_items
from lookalike.plan.queries import list_queries
from lookalike.progress import counted, log
from lookalike.quality.metrics import QUERIES_FOR_A_TIE
from lookalike.quality.trained_on import read_trained_on
from lookalike.records.manifest import ITEMS_FILE
from lookalike.records.model import Fit, ModelInfo
from lookalike.settings import Settings
from lookalike.settings.run import NO_QUERIES
from lookalike.settings.training import TrainingSettings
from lookalike.store.hashes import Hashes
from lookalike.store.item_table import take_rows
from lookalike.store.releases import LostRaceError
from lookalike.training.copies import forbidden_contents
from lookalike.training.curve import sparkline
from lookalike.training.examples import Examples
from lookalike.training.photos import Photos, choose_photos, with_candidates
from lookalike.training.splitting import FEW_IMAGES, Rows, Split, split

if TYPE_CHECKING:
    from lookalike.training.trainer import TrainingResult

_MOST_PRODUCTS = 0.8
"""Where fewer of the products are trained on, too many unlabelled photos would show one of the others."""


@dataclass(frozen=True)
class TrainingSet:
    base: ModelInfo
    listing: Listing
    """The training and validation images, and no others."""
    validation_ids: pa.ChunkedArray
    queries: Hashes
    reserved: int
    scene_ids: pa.ChunkedArray
    """The training images of products with few photos."""
    scenes: int
    """For each of those products."""
    photos: Photos


def choose_training_set(ledgers: Ledgers, settings: Settings, model: str | None, fit: Fit | None) -> TrainingSet:
    """Divide the catalogue before reading any of it, so that a large one costs only its sample."""
    workspace, snapshot = ledgers.workspace, ledgers.snapshot
    listing, _ = list_items(ledgers, settings.location("catalogue"), settings)
    if listing.dim:
        raise UsageError("Fine-tuning needs images, and this catalogue brings its own vectors.")
    images = _distinct_photos(ledgers, listing)
    snapshot.hold()
    source = list_queries(ledgers, settings, listing)
    if source.lost:
        raise LookalikeError(
            f"Unread queries can't be kept out of training. Give --queries, or --queries {NO_QUERIES}."
        )
    if source.uri:  # Nothing is reserved then, so the rollout needs these queries.
        snapshot.store.remember_queries(source.uri)
    base = choose_model(workspace, snapshot, settings, model or settings.asked("model"), fit or settings.asked("fit"))
    if settings.dim and settings.dim > base.dim:
        raise UsageError(f"Expected --dim to be at most the {base.dim} that {base.name} gives, found {settings.dim}.")

    if source.listing:
        asked = pq.read_table(source.listing.path, filters=pc.field("problem").is_null())
        images = images.filter(~pc.field("uri").isin(asked["uri"]))
    parts, few, scenes, photos = _divide(ledgers, settings, listing, images, reserve=not source.listing)
    queries = np.array(sorted(snapshot.taken_down), "S16")  # Those may no more be trained on than a query.
    if source.listing:
        options = ledgers.options.allowing([*source.listing.allow, *photos.allow])
        queries = np.concatenate([queries, forbidden_contents(asked, photos.table, options)])
    elif len(parts.reserved) < QUERIES_FOR_A_TIE:
        log.warning(
            "%s can be reserved for the gate, so a rollout %s. --queries would let it judge a small gain.",
            f"Only {counted(len(parts.reserved), 'image')}" if len(parts.reserved) else "No image",
            "will stage the model" if scenes else "needs a clear gain to pass",
        )

    chosen = take_rows(images, np.concatenate([parts.training, parts.validation]))["id"]
    sample = replace(listing, path=workspace.scratch() / "training.parquet", count=len(chosen))
    pq.write_table(pq.read_table(listing.path, filters=pc.field("id").isin(chosen)), sample.path)
    log.info("Tuning %s on %s of %s catalogue images", base.name, f"{len(chosen):,}", f"{len(images):,}")
    validation_ids, scene_ids = chosen[len(parts.training) :], take_rows(images, few)["id"]
    return TrainingSet(base, sample, validation_ids, queries, len(parts.reserved), scene_ids, scenes, photos)


def _divide(
    ledgers: Ledgers, settings: Settings, listing: Listing, images: pa.Table, *, reserve: bool
) -> tuple[Split, Rows, int, Photos]:
    """The parts of `images`, those to make scenes from, how many of each product, and the shoppers' photos."""
    from lookalike.training.recipe import SCENES_OF_A_PRODUCT, choose_limits

    limits = choose_limits(settings.only(TrainingSettings), settings.max_images)
    photos = choose_photos(ledgers, settings, listing, limits.photos)
    products = images["product"].cast(pa.large_string()).combine_chunks().dictionary_encode()
    codes = products.indices.to_numpy()

    def divided() -> Split:
        first = pc.index_in(photos.products, products.dictionary).drop_null().to_numpy()
        return split(
            images["id"],
            products,
            reserve=reserve,
            max_images=limits.images - len(photos.table),
            seed=settings.seed,
            max_scenes=limits.scenes,
            pairs_suffice=settings.train == "head",
            first=first.astype(np.int64),
        )

    if not len(images) or not len((parts := divided()).training):
        raise UsageError(
            "Fine-tuning needs products with a photo of their own that is not a query, and found none. With "
            "--max-scenes 0, it needs labels with at least two images. Check the labels, or raise --max-images."
        )
    if photos.table["label"].null_count and len(np.unique(codes[parts.training])) < _MOST_PRODUCTS * (codes.max() + 1):
        photos = with_candidates(photos, ledgers)
        parts = divided()
    trained = products.dictionary.take(np.unique(codes[parts.training]))
    few = parts.training[np.bincount(codes)[codes[parts.training]] < FEW_IMAGES]
    scenes = min(limits.scenes // len(np.unique(codes[few])), SCENES_OF_A_PRODUCT) if len(few) else 0
    inside = photos.within(trained.cast(pa.string()))
    if outside := len(photos.table) - len(inside.table):
        log.info("Left out %s of --photos that may show a product which is not trained on.", counted(outside, "photo"))
    return parts, few, scenes, inside


def _distinct_photos(ledgers: Ledgers, listing: Listing) -> pa.Table:
    """One row for each photo, unless the items that show it have several labels. `product` is its label, or its id.

    A copy would be read for nothing, and one in the reserve is no query: the gate asks with each photo once, and never
    with one that was trained on. Nothing has been read yet, so only the live version can tell a copy by its bytes.
    """
    known = "SELECT NULL::VARCHAR AS uri, NULL::VARCHAR AS content"
    if live_items := ledgers.snapshot.live_file(ITEMS_FILE):
        items = parquet([live_items])
        known = f"SELECT uri, min(hex(content_hash)) AS content FROM {items} GROUP BY uri"
    with ledgers.workspace.connect() as db:
        return db.sql(f"""
            SELECT min(id) AS id, arg_min(uri, id) AS uri, coalesce(min(label), min(id)) AS product
            FROM {parquet([listing.path])} LEFT JOIN ({known}) USING (uri)
            WHERE problem IS NULL GROUP BY coalesce(content, uri)
            HAVING min(label) IS NOT DISTINCT FROM max(label) ORDER BY id
        """).to_arrow_table(BATCH_ROWS)


def train_model(
    ledgers: Ledgers, settings: Settings, examples: TrainingSet, embedded: Items | None
) -> "TrainingResult":
    """Train and store a model. A head needs the set's `embedded` items; blocks read the images themselves."""
    from lookalike.training.trainer import finetune

    if embedded:
        table = embedded.table("id", "label", "content_hash")
        addresses = embedded.addresses(table["id"])
        vectors = gather(embedded.vectors.without_head(), np.arange(embedded.count))
    else:
        listed = pq.read_table(examples.listing.path)
        table, addresses, vectors = listed.select(["id", "label"]), addresses_of(listed), None
    photos = examples.photos
    # Shoppers' photos name a product without a label by its id.
    named = pc.if_else(pc.is_in(table["id"], photos.products), table["id"], None)
    table = table.set_column(1, "label", pc.coalesce(table["label"], named)).append_column("address", addresses)
    table = table.append_column("validation", pc.is_in(table["id"], examples.validation_ids))
    table = table.append_column("scenes", pc.is_in(table["id"], examples.scene_ids))
    workspace, store = ledgers.workspace, ledgers.snapshot.store
    dest = workspace.scratch()
    result = finetune(
        store.models.local_folder(examples.base.fingerprint),
        Examples(table, vectors, examples.queries, examples.reserved, examples.scenes, photos.table),
        settings.only(TrainingSettings),
        ledgers.options.allowing([*examples.listing.allow, *photos.allow]),
        checkpoints=store.at("checkpoints"),
        scratch=workspace.scratch(),
        dest=dest,
    )
    if np.isin(read_trained_on(dest), np.array(list(ledgers.snapshot.newly_taken_down()), "S16")).any():
        raise LostRaceError(
            "Photos that it learnt from were taken down meanwhile, so no model was stored. Run it again."
        )
    store.models.save(dest, result.info)
    for name, text in summary_lines(result).items():
        log.info("  %-10s  %s", name, text)
    if result.before and result.after["recall@1"] < result.before["recall@1"] - settings.max_rollout_loss:
        log.warning("Validation recall@1 fell. Try a lower --learning-rate or fewer --steps before a rollout.")
    return result


def summary_lines(result: "TrainingResult") -> dict[str, str]:
    """A run in a few named lines, for the terminal and for Prefect."""
    counts, recipe = result.counts, result.recipe
    images = f"{counts['training']:,} trained on, which show {counts['labels']:,} products"
    images += f", {counts['validation']:,} for validation" if counts["validation"] else ""
    images += f", {counts['reserved']:,} reserved for the gate" if counts["reserved"] else ""
    images += f", {counts['left_out']:,} left out as queries, copies or unusable" if counts["left_out"] else ""
    recall = "  ".join(f"{name} {result.before[name]:.3f} -> {after:.3f}" for name, after in result.after.items())
    scenes = (
        f"{counts['scenes']:,} from {counts['cut_out']:,} photos that were cut out and {counts['altered']:,} altered"
    )
    photos = f"{counts['labelled_photos']:,} with a label, and {counts['unlabelled_photos']:,} without"
    photos += f", of which {counts['guessed_photos']:,} were given one" if counts["unlabelled_photos"] else ""
    lines = {
        "Model": f"{result.info.name} ({result.info.fingerprint}), {result.info.dim} dimensions",
        "Images": images,
        "Scenes": scenes if counts["scenes"] else "",
        "Photos": photos if counts["labelled_photos"] or counts["unlabelled_photos"] else "",
        "Loss": f"{recipe.loss} over {recipe.steps:,} steps: {sparkline(result.curve)}",
        "Validation": f"{recall} (catalogue images, which flatter every model)" if recall else "too few real images",
    }
    return {name: text for name, text in lines.items() if text}
