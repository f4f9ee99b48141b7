"""When and where the deployments run."""

from pydantic import Field, SecretStr

from lookalike.settings.base import Slice
from lookalike.settings.run import Location

NEVER = "never"


class ScheduleSettings(Slice):
    reindex_cron: str = Field("0 2 * * *", description=f"When the reindex runs: a cron line, or `{NEVER}`.")
    prune_cron: str = Field("0 14 * * 0", description=f"When the store is pruned: a cron line, or `{NEVER}`.")
    backfill_cron: str = Field(NEVER, description=f"When a backfill runs: a cron line, or `{NEVER}`.")
    backfill_model: Location | None = Field(None, description="The model to backfill with, in place of the live one.")
    backfill_max_images: int | None = Field(
        None, ge=1, description="The most images that one scheduled backfill takes."
    )
    backfill_max_minutes: float | None = Field(
        None, gt=0, description="The longest that one scheduled backfill embeds."
    )
    timezone: str = Field("UTC", description="The time zone of the cron lines, such as Europe/Paris.")
    alert_webhook: SecretStr | None = Field(
        None, description="A URL to post to when a run is refused, fails or crashes."
    )
    work_pool: str | None = Field(None, description="Hand the runs to this Prefect work pool's workers, and exit.")
    work_image: str | None = Field(None, description="The container image, for a work pool that runs containers.")
    server_port: int = Field(4200, ge=0, le=65535, description="The local Prefect server's port; 0 takes any free one.")
