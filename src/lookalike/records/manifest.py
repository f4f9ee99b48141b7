"""`manifest.json`: what a version holds and what the gate made of it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, Self, cast

from lookalike.progress import counted
from lookalike.records.breakdown import Breakdown
from lookalike.records.index import IndexInfo
from lookalike.records.model import ModelInfo
from lookalike.records.unfetched import Unfetched

FORMAT = 1

MANIFEST_FILE = "manifest.json"
ITEMS_FILE = "items.parquet"
REJECTED_FILE = "rejected.parquet"
CHANGES_FILE = "changes.parquet"
REPORT_FILE = "report.html"
MODEL_FOLDER = "model"

CheckName = Literal["coverage", "integrity", "index-recall", "label-recall", "rollout", "hold"]
RuleName = Literal[
    "coverage.rejected",
    "coverage.newly-rejected",
    "coverage.placeholder",
    "coverage.unfetched",
    "coverage.vanished",
    "coverage.category-vanished",
    "coverage.unverified",
    "coverage.sample",
    "label-recall.floor",
    "label-recall.drop",
    "label-recall.queries",
    "rollout.loss",
    "rollout.drop",
    "rollout.baseline",
]
"""The rules that can be accepted apart from the rest of their check."""
Change = Literal["added", "removed", "re-photographed", "edited"]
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
    name: str | None = None
    """What `--accept` takes for this rule alone. None where only its check can be named."""
    remedy: str | None = None

    @classmethod
    def of(cls, name: RuleName, rule: str, passed: bool, value: str, limit: str, live: str | None = None) -> Self:
        return cls(cast(CheckName, name.partition(".")[0]), rule, passed, value, limit, live, name)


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
class LabelRecall:
    """Label recall measured as a nightly run measures it, for the next one to compare with.

    A rollout's metrics won't do: they come from exact search, on the queries and results that suit both models.
    """

    kind: QueryKind
    used: int
    recall: dict[str, float]


@dataclass(frozen=True)
class Peak:
    """What an earlier version reached in one measure, which no version has equalled since."""

    version: str
    until: datetime
    """When the next version was gated."""
    value: float
    items: int
    queries: int
    limit: float
    """The loosest nightly limit on this measure since."""


Memory = dict[str, list[Peak]]
"""By measure: `items`, `images` or `recall@K`."""


@dataclass(frozen=True)
class Gate:
    findings: list[Finding]
    metrics: Metrics
    live_metrics: Metrics
    """The live version's. In a rollout, the live model's on this candidate's gallery and queries."""
    queries: QueryInfo | None
    accepted: list[CheckName] = field(default_factory=list)
    yardstick: LabelRecall | None = None
    accepted_rules: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    """What could not be checked, and why, worded for people."""
    memory: Memory = field(default_factory=dict)
    """What the next candidate is held to besides this version, should this one go live."""
    renaming: str | None = None
    """How live items' ids and labels changed, where the catalogue is read otherwise than for the live version."""
    breakdown: Breakdown | None = None
    unproven: bool = False
    """The model is new, and no real photo could judge it, so the candidate waits for `promote`."""

    @property
    def used_held_out(self) -> bool:
        return self.queries is not None and self.queries.kind == "held-out"

    @property
    def consent(self) -> list[str]:
        """The checks and single rules whose refusal was overridden."""
        return [*self.accepted, *self.accepted_rules]

    @property
    def refusals(self) -> list[Finding]:
        return [each for each in self.findings if not each.passed and not {each.check, each.name} & {*self.consent}]

    @property
    def needed_consent(self) -> list[str]:
        """The least that `--accept` must name for this candidate to go live."""
        return sorted({finding.name or finding.check for finding in self.refusals})

    def accepting(self, names: Collection[str]) -> Self:
        """With the refusals that `names` cover overridden. Names that cover none are not recorded."""
        refusals = [finding for finding in self.refusals if finding.check != "integrity"]
        checks = {finding.check for finding in refusals if finding.check in names}
        rules = {each.name for each in refusals if each.name and each.name in names and each.check not in checks}
        return replace(
            self, accepted=sorted({*self.accepted, *checks}), accepted_rules=sorted({*self.accepted_rules, *rules})
        )

    def why_refused(self) -> str:
        reasons = [f"{each.check}: {each.rule}: {each.value} (limit: {each.limit})." for each in self.refusals]
        reasons += [finding.remedy for finding in self.refusals if finding.remedy]
        if "integrity" not in self.needed_consent:
            options = " ".join(f"--accept {name}" for name in self.needed_consent)
            reasons.append(f"To override, promote it with {options}.")
        return " ".join(reasons)


@dataclass(frozen=True)
class Counts:
    """Items, but `embedded` and `reused` are photos. `added`, `changed` and `removed` compare with the live version."""

    indexed: int
    rejected: int
    embedded: int
    reused: int
    added: int
    changed: int
    removed: int
    products: int | None = None
    """Different labels among the indexed items."""
    photos: int | None = None
    """Different images, or supplied vectors, among them."""
    edited: int | None = None
    """Items with the same photo as before and another address, label or column. Those `changed` have another photo."""

    def differences(self) -> str:
        counts = {"added": self.added, "removed": self.removed, "re-photographed": self.changed, "edited": self.edited}
        return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


@dataclass(frozen=True)
class Export:
    """What a catalogue of products and variants holds. A product without variants counts as one."""

    format: str
    products: int
    variants: int
    unpublished_products: int
    unpublished_variants: int
    unused_photos: int
    """Products' photos that no item has, because each variant has photos of its own."""

    def __str__(self) -> str:
        text = f"{self.format}: {counted(self.products, 'product')}, {counted(self.variants, 'variant')}"
        if self.unpublished_variants:
            products, variants = self.unpublished_products, self.unpublished_variants
            text += f"; left out as unpublished: {counted(products, 'product')}, {counted(variants, 'variant')}"
        if self.unused_photos:
            text += f"; {counted(self.unused_photos, 'product photo')} unused, as every variant has its own"
        return text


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
    device: str | None = None
    """What this run embedded on. None where it embedded nothing."""
    precision: str | None = None
    generation: str | None = None
    """Changes whenever stored vectors are set aside to be made again."""
    export: Export | None = None
    unfetched: Unfetched = field(default_factory=Unfetched)

    @property
    def fingerprint(self) -> str | None:
        return self.model.fingerprint if self.model else None

    @property
    def searched_files(self) -> list[str]:
        """What a search by vector reads."""
        return [ITEMS_FILE, *(file.name for file in self.index.files)]
