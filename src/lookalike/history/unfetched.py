"""From a run's failed fetches to the hosts at fault, and the items that are stale."""

from collections.abc import Sequence
from pathlib import Path

from lookalike.history.recording import ADDRESS
from lookalike.io import sql
from lookalike.io.tables import read_table
from lookalike.plan.shards import FAILURE_SCHEMA
from lookalike.records.manifest import ITEMS_FILE, REJECTED_FILE
from lookalike.records.unfetched import Host, Unfetched

_HOSTS = 10
_HOST = "coalesce(nullif(regexp_extract(uri, '^[^/]+//[^/?#]*'), ''), 'local files')"
# What `io` says of a host that is away, overloaded or throttling: in its own words, then in S3's and its clients'.
_SILENT = (
    r"(?i)connect|timed out|stopped answering|TLS failed|HTTP (5\d\d|408|425|429)"
    r"|SlowDown|Throttling|InternalError|ServiceUnavailable|timeout|error sending request"
)

# A host is down if half of its items failed, or if it was silent for several, and for a tenth of those that it was
# asked about. An image that the listing has a change token for is asked about only when that is new.
_BY_HOST = f"""
    SELECT host, listed, coalesce(indexed, 0) AS indexed, unfetched, stale, reason,
        2 * unfetched >= listed OR silent >= greatest(3, asked / 10) AS is_down
    FROM (
        SELECT host, count(*) AS unfetched, count(*) FILTER (is_stale) AS stale, mode(reason) AS reason,
            count(*) FILTER (regexp_matches(reason, '{_SILENT}')) AS silent
        FROM unfetched GROUP BY host)
    JOIN (
        SELECT {_HOST} AS host, count(*) AS listed, count(*) FILTER (token IS NULL OR uri IN (FROM pending)) AS asked
        FROM listed GROUP BY host) USING (host)
    LEFT JOIN (SELECT {_HOST} AS host, count(*) AS indexed FROM items GROUP BY host) USING (host)
    ORDER BY is_down AND indexed > 0 DESC NULLS LAST, unfetched DESC, host LIMIT {_HOSTS}
"""


def find_unfetched(
    db: sql.Connection, listing: Path, pending: Path, folder: Path, failures: Sequence[str], stale_items: Path
) -> Unfetched:
    """`pending` has the URIs that the run read. `failures` are the locations of the tables of those that failed.

    `folder` has the items and the rejections. Neither has the URI of a photo that was taken down, so that isn't missed.
    Writes `stale_items`, if there are any. That table has `id_md5`, since an id may be an address, and `reason`.
    """
    sql.load(db, "failures", FAILURE_SCHEMA, map(read_table, failures))
    db.execute(f"""
        CREATE VIEW items AS SELECT id, uri FROM {sql.parquet([folder / ITEMS_FILE])};
        CREATE VIEW wanted AS SELECT uri FROM items UNION ALL SELECT uri FROM {sql.parquet([folder / REJECTED_FILE])};
        CREATE VIEW listed AS SELECT id, uri, token FROM {sql.parquet([listing])} WHERE problem IS NULL;
        CREATE VIEW pending AS SELECT uri FROM {sql.parquet([pending])};
        CREATE TABLE unfetched AS
        SELECT id, {_HOST} AS host, id IN (SELECT id FROM items SEMI JOIN failures USING (uri)) AS is_stale,
            regexp_replace(replace(reason, uri, 'the image'), {sql.literal(ADDRESS)}, '\\1/…', 'g')[:200] AS reason
        FROM listed JOIN (SELECT DISTINCT ON (uri) uri, reason FROM failures WHERE NOT gone) USING (uri)
        WHERE uri IN (FROM wanted SEMI JOIN failures USING (uri))
    """)
    count, stale = db.sql("SELECT count(*), count(*) FILTER (is_stale) FROM unfetched").fetchall()[0]
    if stale:
        db.sql("SELECT md5(id) AS id_md5, reason FROM unfetched WHERE is_stale").write_parquet(
            str(stale_items), compression="zstd"
        )
    return Unfetched(count, stale, [Host(*row) for row in db.sql(_BY_HOST).fetchall()] if count else [])
