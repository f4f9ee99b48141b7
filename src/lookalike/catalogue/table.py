"""From a table's rows to items: one per image, each with an id of its own."""

import pyarrow as pa

from lookalike.catalogue import places, secret_urls, tokens
from lookalike.catalogue.columns import Columns, images_in
from lookalike.errors import LookalikeError
from lookalike.io import sql
from lookalike.io.locations import USERINFO, absolute, is_http, is_local, join

_RESOLVED = pa.schema([("cell", pa.string()), ("resolved", pa.string())])
_IS_HTTP = "regexp_matches(address, '^https?://')"


class SharedIdError(LookalikeError):
    """The id column doesn't tell the rows apart."""

    part = "id"


def define_macros(db: sql.Connection) -> None:
    """`clean` trims a cell and makes a blank one null. `redacted` takes the secrets out of the URLs in one."""
    edge = r"[\s\p{Z}\x{200b}\x{feff}]"
    db.execute(rf"""
        CREATE MACRO clean(cell) AS CASE WHEN cell IS NULL OR cell = '' THEN NULL
            WHEN ascii(cell) BETWEEN 33 AND 127 AND ascii(right(cell, 1)) BETWEEN 33 AND 127 THEN cell
            ELSE nullif(regexp_replace(cell, '^{edge}+|{edge}+$', '', 'g'), '') END;
        CREATE MACRO public_uri(url) AS {places.public("url")};
        CREATE MACRO redacted(cell) AS if(contains(cell, '://'), array_to_string(list_transform(
            regexp_extract_all(regexp_replace(cell, '{USERINFO}', '\1\2', 'g'),
            '(?i)https?://[^\s"''<>|]*|(?s:.)[^hH]*'), lambda part: public_uri(part)), ''), cell);
        CREATE MACRO split_images(cell, is_plural) AS CASE
            WHEN cell IS NULL THEN []
            WHEN NOT regexp_matches(cell, '^\[|[\s,;|]') THEN [cell]
            WHEN starts_with(cell, '[') AND json_valid(cell)
                THEN list_transform(json_extract_string(cell, '$[*]'), lambda image: clean(image))
            WHEN regexp_full_match(cell, '\[''.*''\]') THEN regexp_extract_all(cell, '''([^'']*)''', 1)
            WHEN regexp_matches(cell, '^[a-zA-Z0-9]+://') THEN string_split(
                regexp_replace(rtrim(cell, ',;| '), '[\s,;|]+([a-zA-Z0-9]+://)', chr(0) || '\1', 'g'), chr(0))
            WHEN is_plural THEN regexp_split_to_array(cell, '\s*[,;|\n]\s*')
            ELSE [cell] END;
        CREATE MACRO each_once(images) AS CASE WHEN len(images) = 1 AND images[1] <> '' THEN images ELSE
            list_filter(images, lambda image, at_: image <> '' AND list_position(images, image) = at_) END
    """)


def items(db: sql.Connection, columns: Columns, location: str, allow: tuple[str, ...], root: str | None = None) -> str:
    """The query that gives the listing of the rows in `raw`. File names start from `root`, else from the table."""
    base = join(absolute(root), "") if root else places.base_of(location)
    _one_row_per_image(db, columns, base, slash_is_base=bool(root) and not is_local(base))
    places.check(db, "images", location, allow)
    _name_items(db, columns, base)
    unknown = places.unknown_scheme("address")
    sql.load(db, "found", tokens.FOUND, tokens.look_up(db, f"FROM images WHERE NOT {_IS_HTTP} AND NOT {unknown}"))
    secrets = f"if(uri = address, '', {secret_urls.secrets_digest('address')})"
    return rf"""
        SELECT id, uri, nullif(address, uri) AS address,
            if({_IS_HTTP}, {secrets} || 'updated:' || updated, token) AS token, size,
            coalesce(modified, CASE
                WHEN regexp_full_match(updated, '\d{{4}}[-/].*') THEN try_cast(updated AS TIMESTAMPTZ)
                WHEN regexp_full_match(updated, '\d{{10}}') THEN to_timestamp(updated::BIGINT)
                WHEN regexp_full_match(updated, '\d{{13}}') THEN to_timestamp(updated::BIGINT / 1000) END) AS modified,
            label, category,
            CASE WHEN address IS NULL THEN 'no image: row ' || row
                WHEN {_IS_HTTP} THEN NULL
                WHEN {unknown} THEN 'not a kind of URL that can be read'
                WHEN name IS NULL THEN 'not found' ELSE problem END AS problem
            {published(columns)}
        FROM items LEFT JOIN found ON name = address ORDER BY items.row, items.position
    """


def described(columns: Columns) -> str:
    """SQL for what a row of `raw` says of its item: given_id, label, category and the kept k0, k1..."""
    values = (column.text if column.is_typed else f"redacted({column.cleaned})" for column in columns.kept.values())
    kept = "".join(f", {value} AS k{at}" for at, value in enumerate(values))
    label, category = (
        f"nfc_normalize(replace(redacted({columns.text(part)}), chr(160), ' '))" for part in ("label", "category")
    )
    return f"redacted({columns.text('id')}) AS given_id, {label} AS label, {category} AS category {kept}"


def published(columns: Columns) -> str:
    return "".join(f", k{at} AS {sql.identifier(name)}" for at, name in enumerate(columns.kept))


def refuse_shared_ids(db: sql.Connection, relation: str, what: str, noun: str) -> None:
    """`what` is SQL for the thing that an id names."""
    if db.sql(f"SELECT count(DISTINCT hash(id)) = count(*) FROM {relation}").fetchall()[0][0]:
        return
    for name, first, second, same in db.sql(f"""
        SELECT id, min(row), max(row), count(DISTINCT {what}) = 1 FROM {relation}
        WHERE hash(id) IN (SELECT hash(id) FROM {relation} GROUP BY 1 HAVING count(*) > 1)
        GROUP BY id HAVING count(*) > 1 ORDER BY 3 LIMIT 1
    """).fetchall():
        fix = "If that column names a product, pass it to --label-column."
        if same:
            raise SharedIdError(f"Rows {first} and {second} of the table both have the id {name!r}. Remove one.")
        raise SharedIdError(f"Rows {first} and {second} of the table give the id {name!r} to two {noun}. {fix}")


def _one_row_per_image(db: sql.Connection, columns: Columns, base: str, *, slash_is_base: bool) -> None:
    """Make `images`, in which a row without any has a null address."""
    every = f"list_concat({', '.join(map(images_in, columns.images))})"
    if slash_is_base:
        every = f"list_transform({every}, lambda cell: regexp_replace(cell, '^/([^/])', '\\1'))"
    db.execute(f"""
        CREATE TABLE cells AS
        WITH listed AS (
            SELECT row, {every} AS every, {columns.text("updated")} AS updated, {described(columns)} FROM raw),
        once AS (SELECT *, each_once(every) AS images FROM listed),
        filled AS (SELECT *, if(len(images) = 0, [NULL], images) AS own FROM once)
        SELECT row, updated, given_id, label, category {"".join(f", k{at}" for at in range(len(columns.kept)))},
            unnest(own) AS cell, generate_subscripts(own, 1) AS position
        FROM filled
    """)
    if nested := db.sql("""SELECT row FROM cells WHERE starts_with(cell, '{"') ORDER BY row LIMIT 1""").fetchall():
        raise LookalikeError(
            f"Expected a path or URL in row {nested[0][0]} of the table, but found a nested record. "
            "Give those a column of their own, and name it with --uri-column."
        )
    plain = places.resolve_plain("cell", base)
    unusual = sql.batches(db, f"SELECT DISTINCT cell FROM cells WHERE cell IS NOT NULL AND {plain} IS NULL")
    cells = (cell for batch in unusual for cell in batch.column(0).to_pylist())
    sql.load_rows(db, "unusual", _RESOLVED, ((cell, places.resolve(cell, base)) for cell in cells))
    db.execute(f"""
        CREATE TABLE images AS
        SELECT *, public_uri(address) AS uri FROM (
            SELECT * EXCLUDE (resolved), coalesce(resolved, {plain}) AS address
            FROM cells LEFT JOIN unusual USING (cell));
        DROP TABLE cells; DROP VIEW raw; DROP TABLE IF EXISTS lines; DROP TABLE IF EXISTS variants
    """)


def _name_items(db: sql.Connection, columns: Columns, base: str) -> None:
    """Make `items`: the images, each with a unique id, without rows that only repeat another."""
    secret_urls.keep_apart(db)
    if columns.label_from_folder:
        path = f"if({_IS_HTTP}, try(url_decode(split_part(uri, '?', 1))), uri)"
        db.execute(f"UPDATE images SET label = nullif(nfc_normalize(split_part({path}, '/', -2)), '')")
    elif (
        "label" not in columns.parts
        and "id" in columns.parts
        and db.sql("FROM images WHERE position > 1 LIMIT 1").fetchall()
    ):  # The header didn't show it, but rows hold several images: they are products.
        db.execute("UPDATE images SET label = given_id")
        columns.parts["label"] = columns.parts["id"]
    as_written = f"if(uri = address {'' if is_http(base) else f'OR NOT {_IS_HTTP}'}, redacted(cell), uri)"
    content = "given_id, uri, label, category" + "".join(f", k{at}" for at in range(len(columns.kept)))
    # Rows that would share a name are numbered in the order of what they hold, so that their own order doesn't count.
    db.execute(f"""
        CREATE VIEW named AS SELECT *, coalesce(given_id || if(position > 1, '#' || position, ''), {as_written},
            concat_ws(' of ', 'no image', label)) AS id FROM images;
        CREATE TABLE shared AS SELECT hash(id) AS hashed FROM named GROUP BY 1 HAVING count(*) > 1;
        CREATE TABLE repeated AS
        SELECT * REPLACE (if(given_id IS NULL AND row_number() OVER same_id > 1,
            id || '#' || row_number() OVER same_id, id) AS id)
        FROM (FROM named WHERE hash(id) IN (FROM shared)
            QUALIFY row_number() OVER (PARTITION BY id, {content} ORDER BY updated DESC, row, position) = 1
                OR (given_id IS NULL AND uri IS NULL))
        WINDOW same_id AS (PARTITION BY id ORDER BY {content}, row);
        CREATE VIEW items AS FROM named WHERE hash(id) NOT IN (FROM shared) UNION ALL FROM repeated
    """)
    if db.sql("FROM shared LIMIT 1").fetchall():
        refuse_shared_ids(db, "items", "coalesce(uri, '')", "images")
