"""What a run tells its caller."""

from dataclasses import dataclass, field
from typing import Literal

from lookalike.errors import RefusedError
from lookalike.records.manifest import Finding, Metrics, QueryInfo

RunStatus = Literal["published", "staged", "refused", "unchanged"]


@dataclass(frozen=True)
class RunSummary:
    status: RunStatus
    version: str
    model: str | None
    """The fingerprint, which `--model` and `--expect-model` accept."""
    model_name: str | None
    index: str
    index_why: str
    indexed: int
    embedded: int
    reused: int
    removed: int
    rejected: int
    stale: int
    """Items that could not be fetched, and keep their earlier vector."""
    skipped: int
    """Files that are not images."""
    metrics: Metrics
    live_metrics: Metrics
    queries: QueryInfo | None
    findings: list[Finding]
    accepted: list[str]
    report: str
    limited_by: str | None
    """What embedding waited for most: `reading`, `decoding` or `model`."""
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class BackfillSummary:
    model: str | None
    embedded: int
    remaining: int
    unreachable: int
    limited_by: str | None
    seconds: dict[str, float]


@dataclass(frozen=True)
class PlanSummary:
    """What a run would do."""

    status: Literal["planned"]
    model: str | None
    listed: int
    images: int
    """To read. Those whose content turns out to be known are not embedded."""
    bytes: int
    added: int
    removed: int


@dataclass(frozen=True)
class PruneSummary:
    dry_run: bool
    versions: list[str]
    models: list[str]
    parts: int
    """Vector parts that were merged into fewer."""
    freed_bytes: int
    spared: list[str]
    """Models that were named, but are still within the grace period."""


class CandidateRefusedError(RefusedError):
    def __init__(self, message: str, summary: RunSummary) -> None:
        super().__init__(message, summary)
        self.summary = summary

    def __str__(self) -> str:
        return str(self.args[0])
