"""Which product the label of a query, or of a shopper's photo, means."""

import pyarrow as pa
import pyarrow.compute as pc


def products_of(items: pa.Table) -> pa.ChunkedArray:
    """An item without a label is a product by itself, named by its id."""
    return pc.coalesce(items["label"], items["id"]) if items["label"].null_count else items["label"]


def products_named(names: pa.ChunkedArray, items: pa.Table) -> pa.ChunkedArray:
    """For each name, the product that has it, or has an item with it as `id`. Null where there is none."""
    products = products_of(items)
    # pandas writes whole numbers with a point once one of them is blank.
    spellings = names, pc.replace_substring_regex(names, r"^(\d+)\.0$", r"\1")
    found = pc.coalesce(*(_look_up(each, products, products) for each in spellings))
    by_id = pc.coalesce(*(_look_up(each, items["id"], products) for each in spellings))
    if found.null_count < len(found):  # The number of a product that isn't sold may be an item's by chance.
        by_id = pc.if_else(pc.utf8_is_digit(spellings[1]), None, by_id)
    return pc.coalesce(found, by_id)


def _look_up(names: pa.ChunkedArray, keys: pa.ChunkedArray, values: pa.ChunkedArray) -> pa.ChunkedArray:
    is_named = pc.is_in(keys, pc.unique(names).drop_null())
    return values.filter(is_named).take(pc.index_in(names, keys.filter(is_named).combine_chunks()))
