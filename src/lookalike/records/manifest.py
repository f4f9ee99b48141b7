"""`manifest.json`: what a version holds and what the gate made of it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from lookalike.records.index import IndexInfo
from lookalike.records.model import ModelInfo

FORMAT = 1

MANIFEST_FILE = "manifest.json"
ITEMS_FILE = "items.parquet"
REJECTED_FILE = "rejected.parquet"
REPORT_FILE = "report.html"
MODEL_FOLDER = "model"

CheckName = Literal["coverage", "integrity", "index-recall", "label-recall", "rollout", "hold"]
QueryKind = Literal["held-out", "catalogue-sample", "altered-copies"]
Metrics = dict[str, dict[str, float]]
"""By `index`, `label`, `category` or `source` (altered copies finding their original), then by `recall@K`."""


@dataclass(frozen=True)
class Finding:
    """One rule of one check, measured. `value`, `limit` and `live` are worded for people."""

    check: CheckName
    rule: str
    passed: bool
    value: str
    limit: str
    live: str | None = None


@dataclass(frozen=True)
class QueryInfo:
    """The queries behind label and category recall."""

    kind: QueryKind
    used: int
    unmatched: int
    """Queries with no possible match in the index, which recall leaves out."""
    trained_on: int
    """Queries left out because a model was trained on them."""


@dataclass(frozen=True)
class Yardstick:
    """Label recall measured as a nightly run measures it, for the next one to compare with.

    A rollout's metrics won't do: they come from exact search, on the queries and results that suit both models.
    """

    kind: QueryKind
    used: int
    recall: dict[str, float]


@dataclass(frozen=True)
class Gate:
    findings: list[Finding]
    metrics: Metrics
    live_metrics: Metrics
    """The live version's. In a rollout, the live model's on this candidate's gallery and queries."""
    queries: QueryInfo | None
    accepted: list[CheckName] = field(default_factory=list)
    yardstick: Yardstick | None = None

    @property
    def refusals(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed and finding.check not in self.accepted]

    def why_refused(self) -> str:
        reasons = [f"{each.check}: {each.rule}: {each.value} (limit: {each.limit})." for each in self.refusals]
        checks = sorted({finding.check for finding in self.refusals})
        if "integrity" not in checks:
            reasons.append("To override, promote it with " + " ".join(f"--accept {check}" for check in checks) + ".")
        return " ".join(reasons)


@dataclass(frozen=True)
class Counts:
    """Items. `added`, `changed` and `removed` compare with the version that was live."""

    indexed: int
    rejected: int
    embedded: int
    reused: int
    added: int
    changed: int
    removed: int


@dataclass(frozen=True)
class FileInfo:
    sha256: str
    bytes: int


@dataclass(frozen=True)
class Manifest:
    format: int
    version: str
    created: datetime
    baseline: str | None
    """The version that was live when this one was gated."""
    catalogue: str
    queries: str | None
    sample: int | None
    digest: str
    """Changes with any item, column or rejection."""
    model: ModelInfo | None
    """None where the catalogue brought its own vectors."""
    index: IndexInfo
    counts: Counts
    gate: Gate
    seconds: dict[str, float]
    files: dict[str, FileInfo]
    kept: list[str] = field(default_factory=list)
    """The catalogue's other columns in `items.parquet`."""
    baseline_model: str | None = None
    """The baseline's fingerprint, which outlives the baseline itself."""

    @property
    def fingerprint(self) -> str | None:
        return self.model.fingerprint if self.model else None
