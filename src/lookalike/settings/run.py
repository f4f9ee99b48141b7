"""What a run works on, and how much of it."""

from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PlainSerializer

from lookalike.io.locations import redact
from lookalike.records.model import Fit, Precision
from lookalike.settings.base import Slice

DEFAULT_MODEL = "facebook/dinov2-small"
NO_QUERIES = "none"


def _from_toml_date(value: Any) -> Any:
    return datetime.combine(value, time()) if type(value) is date else value


# Prefect records a flow's parameters as JSON, where a signed URL would be there for anyone to read.
Location = Annotated[str, Field(min_length=1), PlainSerializer(redact, when_used="json")]
Moment = Annotated[
    datetime, BeforeValidator(_from_toml_date), AfterValidator(lambda at: at if at.tzinfo else at.replace(tzinfo=UTC))
]


class RunSettings(Slice):
    catalogue: Location | None = Field(None, description="A folder, prefix or table of images.")
    store: Location | None = Field(None, description="The folder or prefix that holds vectors, models and versions.")
    queries: Location | None = Field(
        None, description=f"A catalogue of held-out query images. The store remembers it; `{NO_QUERIES}` forgets it."
    )
    model: Location = Field(
        DEFAULT_MODEL, description="A Hugging Face name, a folder, or a stored model's fingerprint."
    )
    fit: Fit | None = Field(None, description="Crop to the centre, as most models do, or pad to keep the whole image.")
    stage: bool = Field(False, description="Stop after the gate; `promote` makes the candidate live.")
    sample: int | None = Field(None, ge=1, description="Try only this many items. Never replaces a full index.")
    single_writer: bool = Field(False, description="Promise that runs never overlap, on a store that can't enforce it.")
    json_output: bool = Field(False, alias="json", description="Print one JSON document on stdout.")


class WorkerSettings(Slice):
    ray: str | None = Field(None, description="Run shards on Ray: `local`, or a cluster's address.")
    loaders: int | None = Field(None, ge=1, description="Loader processes per worker. The default follows the cores.")
    precision: Precision = Field(
        "auto", description="auto takes the fastest that holds the tolerance. int8, for a CPU, may not hold it."
    )
    nvjpeg: bool = Field(True, description="Decode plain JPEGs on the GPU as well as on the CPUs.")
    shard_images: int | None = Field(None, ge=1, le=65536, description="Images per shard. The default follows the job.")
    max_image_bytes: ByteSize | None = Field(
        None, ge=1, description="Reject larger files, in place of the usual limit."
    )
    max_image_pixels: int | None = Field(None, ge=1, description="Reject larger images, in place of the usual limit.")
    read_timeout_s: float = Field(30, gt=0, description="Seconds before a stalled read is tried again.")
    read_concurrency: int = Field(64, ge=1, le=256, description="Remote reads that each loader makes at once.")
    retry_rejected: bool = Field(False, description="Try images again that could not be decoded before.")


class ReEmbedSettings(Slice):
    re_embed: bool = Field(False, description="Set the model's stored vectors aside, and make them again.")
    re_embed_since: Moment | None = Field(None, description="Do that for the vectors made at or after this time.")
    re_embed_device: Literal["cpu", "cuda"] | None = Field(None, description="Do that for those made on this device.")

    @property
    def re_embeds(self) -> bool:
        return bool(self.re_embed or self.re_embed_since or self.re_embed_device)


class BackfillSettings(Slice):
    prefix: str | None = Field(None, description="Only items whose id or URI starts with this.")
    since: Moment | None = Field(None, description="Only images modified at or after this time (UTC unless stated).")
    until: Moment | None = Field(None, description="Only images modified before this time.")
    max_images: int | None = Field(None, ge=1, description="Take at most this many images.")
    max_minutes: float | None = Field(None, gt=0, description="Stop embedding after this long.")


class PruneSettings(Slice):
    keep: int = Field(5, ge=1, description="How many published versions, and how many staged ones, to keep.")
    grace_days: float = Field(7, ge=0, description="Spare whatever was written or superseded within this many days.")
    unused_days: float = Field(
        90, ge=0, description="Drop a vector once no version has indexed it, or been asked with it, for this many days."
    )
