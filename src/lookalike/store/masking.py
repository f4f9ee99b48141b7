"""Taking the vector and the address of what was taken down out of tables."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from lookalike.io.tables import is_among
from lookalike.store.hashes import HASH_TYPE
from lookalike.store.takedowns import MASK, REASON, masked, public_id


def mask_items(items: pa.Table, which: pa.ChunkedArray) -> pa.Table:
    """A table with `id` and `uri`, in which these rows are as they are published once their photo is taken down."""
    gone = items.filter(which)
    ids = list(map(public_id, gone["id"].to_pylist(), gone["uri"].to_pylist()))
    return pa.concat_tables(
        [items.filter(pc.invert(which)), _with_values(gone, id=ids, uri=None, content_hash=None, reason=REASON)]
    )


def shows(part: pa.Table, hashes: Collection[bytes]) -> pa.ChunkedArray:
    """Which rows of a vector part hold the vector or the address of one of these contents."""
    has_address = pc.invert(pc.starts_with(part["uri"], MASK)).fill_null(False)
    return pc.and_(is_among(part["hash"].cast(HASH_TYPE), hashes), pc.or_(part["has_vector"], has_address))


def masked_part(part: pa.Table, hashes: Collection[bytes]) -> pa.Table:
    """The same part if it shows none of them. A masked sighting stays, so that no night has to read the image again."""
    if not hashes or not pc.any(is_shown := shows(part, hashes)).as_py():
        return part
    seen = part.filter(is_shown).filter(pc.field("uri").is_valid())
    uris = list(map(masked, seen["uri"].to_pylist()))
    seen = _with_values(seen, uri=uris, has_vector=False, vector=None, reason=None)
    return pa.concat_tables([part.filter(pc.invert(is_shown)), seen])


def _with_values(table: pa.Table, **values: object) -> pa.Table:
    """With a list, or one value for every row, in each of these columns that it has."""
    for at, field in enumerate(table.schema):
        if field.name in values:
            value = values[field.name]
            table = table.set_column(
                at, field, pa.array(value if isinstance(value, list) else [value] * len(table), field.type)
            )
    return table
