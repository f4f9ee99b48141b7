"""The coverage check: did the catalogue arrive whole?"""

from dataclasses import dataclass
from pathlib import Path

import duckdb

from lookalike.records.manifest import ITEMS_FILE, REJECTED_FILE, Finding
from lookalike.settings.gate import GateSettings


@dataclass(frozen=True)
class Changes:
    """A candidate's items against the live version's, matched by id."""

    indexed: int
    rejected: int
    live: int
    added: int
    changed: int
    removed: int
    newly_rejected: int
    turned_into_one: int
    """The most images that were different, or are new, and now have the same bytes."""
    categories: list[tuple[str, int, int]]
    """Each live category that lost items: its name, how many it lost, and how many it had."""


def compare(db: duckdb.DuckDBPyConnection, candidate: Path, live: Path | None) -> Changes:
    """`candidate` and `live` are folders that hold the items and the rejections."""
    for name, file in (("items", ITEMS_FILE), ("rejected", REJECTED_FILE)):
        db.read_parquet(str(candidate / file)).create_view(name)
        (db.read_parquet(str(live / file)) if live else db.table(name).limit(0)).create_view(f"live_{name}")
    db.execute("""
        CREATE TABLE differences AS
        SELECT items.content_hash AS now, live.content_hash AS before, live.category,
            CASE WHEN live.id IS NULL THEN encode(coalesce(items.uri, items.id)) ELSE live.content_hash END AS origin
        FROM items FULL JOIN live_items AS live USING (id)
        WHERE items.content_hash IS DISTINCT FROM live.content_hash
    """)
    counts = db.sql("""
        SELECT (SELECT count(*) FROM items), (SELECT count(*) FROM rejected), (SELECT count(*) FROM live_items),
            count(*) FILTER (before IS NULL), count(*) FILTER (before != now), count(*) FILTER (now IS NULL),
            (SELECT count(*) FROM rejected ANTI JOIN live_rejected USING (id)),
            (SELECT coalesce(max(origins), 0) FROM (
                SELECT count(DISTINCT origin) AS origins FROM differences
                SEMI JOIN (SELECT now FROM differences GROUP BY now HAVING count(*) > 1) USING (now) GROUP BY now))
        FROM differences
    """).fetchall()[0]
    categories = db.sql("""
        SELECT category, lost, had
        FROM (SELECT category, count(*) AS lost FROM differences WHERE now IS NULL GROUP BY category)
        JOIN (SELECT category, count(*) AS had FROM live_items GROUP BY category) USING (category)
        ORDER BY lost / had DESC, category
    """).fetchall()
    return Changes(*counts, categories)  # type: ignore[call-arg]


def too_stale(stale: int, listed: int, limits: GateSettings) -> bool:
    """Whether so many images could not be fetched that their earlier vectors would hide an outage."""
    return stale > max(limits.tolerated_images, limits.max_rejected * listed)


def check_coverage(changes: Changes, stale: int, limits: GateSettings) -> list[Finding]:
    def rule(name: str, count: int, of: int, share: float, tolerated: int = 0, where: str = "") -> Finding:
        limit = f"{share * 100:g}%" + (f" or {tolerated:,} images" if tolerated else "")
        value = f"{count:,} of {of:,} ({count / max(of, 1):.1%}){where}"
        return Finding("coverage", name, count <= max(tolerated, share * of), value, f"at most {limit}")

    listed, few = changes.indexed + changes.rejected, limits.tolerated_images
    new_share = limits.max_new_rejected if changes.live else limits.max_first_rejected
    findings = [
        rule("Images rejected", changes.rejected, listed, limits.max_rejected),
        rule("Images newly rejected", changes.newly_rejected, listed, new_share, few),
        rule("Images that became one placeholder", changes.turned_into_one, listed, new_share, few),
    ]
    if stale:
        findings.append(rule("Images that could not be fetched", stale, listed, limits.max_rejected, few))
    if changes.live:
        findings.append(rule("Live items that vanished", changes.removed, changes.live, limits.max_vanished, few))
    for name, lost, had in [each for each in changes.categories if each[2] >= limits.sizeable_category][:1]:
        findings.append(rule("Items gone from one category", lost, had, limits.max_category_vanished, 0, f" in {name}"))
    return findings
