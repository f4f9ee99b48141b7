"""When the deployments run."""

from pydantic import Field

from lookalike.settings.base import Slice


class ScheduleSettings(Slice):
    reindex_cron: str = Field("0 2 * * *", description="When the nightly reindex runs.")
