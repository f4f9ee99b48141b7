import pyarrow.parquet as pq

import lookalike

# Names that the queries between a table and `items.parquet` use for their own columns.
TAKEN = ["content_hash", "_place", "_reason", "_stale", "_digest", "hash", "Score", "token", "problem", "row"]
FREE = ["position", "name", "place", "gone", "current", "cell", "k0", "_note"]


def test_a_kept_column_of_any_name_is_published_with_its_values(shop):
    rows = [row | {name: f"{name} of {row['uri']}" for name in TAKEN + FREE} for row in shop.rows()[:12]]
    shop.write(rows)
    assert shop.reindex("--keep-columns", ",".join(TAKEN + FREE))["indexed"] == 12
    published = {name: f"catalogue_{name}" for name in TAKEN} | {name: name for name in FREE}
    searcher = lookalike.open(shop.store)
    for item in pq.read_table(searcher.folder / "items.parquet").to_pylist():
        expected = {column: f"{name} of {item['id']}" for name, column in published.items()}
        assert {column: item[column] for column in expected} == expected
        hit = searcher.search(shop.folder / item["id"], k=1)[0]
        assert (hit.id, hit.columns) == (item["id"], expected)
