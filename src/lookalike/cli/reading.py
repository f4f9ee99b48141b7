"""The commands that use a version: download and search."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import lookalike
from lookalike.cli.options import Source, Version, with_settings
from lookalike.cli.output import print_json, print_table, say, size
from lookalike.errors import UsageError
from lookalike.io.locations import absolute, public_uri
from lookalike.progress import log
from lookalike.settings import Settings
from lookalike.store import download as downloads
from lookalike.store.store import Store

if TYPE_CHECKING:
    from lookalike.search import Hit

Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TEST",
        help="Only items that pass, as in `price<=50`, `brand=Acme`, `brand!=Acme`, `brand in a,b` or "
        "`label in @FILE`. Repeat it for more tests.",
    ),
]
MinScore = Annotated[float | None, typer.Option(help="Leave out results with a lower cosine.")]
NONE_PASSES = "No item passes --where. Text must match exactly, in its letter case too."


@with_settings()
def download(
    settings: Settings,
    store: Annotated[str, typer.Argument(metavar="STORE", help="A store's folder, prefix or URL.")],
    dest: Annotated[Path, typer.Argument(metavar="DEST", help="The folder for `VERSION/` and the link `current`.")],
    version: Version = None,
    expect_model: Annotated[
        str | None, typer.Option(metavar="FINGERPRINT", help="Refuse an index that was built with any other model.")
    ] = None,
) -> None:
    """Copy the live version, verified. Fetches only the files that changed, and resumes."""
    result = downloads.download(Store(absolute(store)).require(), dest, version, expect_model)
    manifest = result.manifest
    if settings.json_output:
        document = {"version": manifest.version, "path": str(result.path), "model": manifest.fingerprint}
        print_json(document | {"fetched_bytes": result.fetched_bytes})
    else:
        say(f"{manifest.version} is at {result.path} ({size(result.fetched_bytes)} fetched)")


@with_settings("device", "allow")
def search(
    settings: Settings,
    source: Source,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="Find what looks like this. - is stdin.")] = None,
    box: Annotated[
        str | None, typer.Option(metavar="LEFT,TOP,RIGHT,BOTTOM", help="Look at these pixels of the upright image.")
    ] = None,
    text: Annotated[str | None, typer.Option(metavar="WORDS", help="Find this, with a CLIP or SigLIP model.")] = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Find what looks like this item.")] = None,
    label: Annotated[
        str | None, typer.Option("--label", metavar="LABEL", help="Find other products like this one.")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="How many results.")] = 10,
    where: Where = None,
    distinct: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Return each value, such as each `label`, once.")
    ] = None,
    min_score: MinScore = None,
    embed: Annotated[bool, typer.Option("--embed", help="Print the image's or text's vector instead.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the results on a page.")] = None,
    version: Version = None,
) -> None:
    """Search a version by image, text, id or label."""
    from lookalike.search.clauses import parse_where

    if [image, text, id, label].count(None) != 3:
        raise UsageError("Give exactly one of --image, --text, --id and --label.")
    if embed and image is None and text is None:
        raise UsageError("--embed needs --image or --text.")
    corners = _corners(box)
    searcher = lookalike.open(source, version, settings.device)
    conditions = parse_where(where or [], searcher.table)
    photo = sys.stdin.buffer if image == "-" else image
    if embed:
        print_json(searcher.embed(photo, text=text, box=corners).tolist())
        return
    found = searcher.search(
        photo, text=text, id=id, label=label, k=k, where=conditions, distinct=distinct, min_score=min_score, box=corners
    )
    hits = cast("list[Hit]", found)
    if settings.json_output:
        print_json([hit.as_dict() for hit in hits])
    elif hits:
        print_hits(hits)
    elif not searcher.filters.select(conditions).count:
        log.info(NONE_PASSES)
    elif min_score is None:
        log.info("There is no other product to show.")
    else:
        log.info("Nothing scores as much as %s.", min_score)
    if html:
        address = absolute(image) if image and image != "-" else None
        if id is not None:
            address = searcher.table.take(searcher.table.rows_of([id]))["uri"][0].as_py()
        elif label is not None:
            first = searcher.products.first_rows(searcher.products.numbers([label]))
            address = searcher.table.take(first)["uri"][0].as_py()
        inventories = Store(absolute(source)).inventories(searcher.manifest.catalogue)
        _draw(html, public_uri(image) if image else text or id or label or "", address, hits, settings, inventories)


def _corners(box: str | None) -> list[float] | None:
    try:
        return None if box is None else [float(side) for side in box.strip("()[] ").split(",")]
    except ValueError:
        raise UsageError(f"Expected --box to be LEFT,TOP,RIGHT,BOTTOM in pixels, found {box!r}.") from None


def print_hits(hits: list[Hit]) -> None:
    rows = [{**hit.as_dict(), "score": f"{hit.score:.3f}", "uri": None} for hit in hits]
    filled = [name for name in rows[0] if any(row[name] is not None for row in rows)] if rows else []
    columns = list(dict.fromkeys(["score", "id", *filled]))
    print_table(([row[name] for name in columns] for row in rows), columns)


def _draw(path: Path, name: str, address: str | None, hits: list[Hit], settings: Settings, inventories: str) -> None:
    from lookalike.catalogue.data_sets import locate
    from lookalike.io.fetch import FetchOptions
    from lookalike.report.pages import write_results
    from lookalike.report.samples import Picture, QueryRow

    found = locate(filter(None, [address, *(hit.uri for hit in hits)]), inventories)
    pictures = [Picture(hit.id, hit.uri and found[hit.uri], hit.label, hit.score) for hit in hits]
    row = QueryRow(Picture(name, address and found[address], None), pictures)
    write_results(path, [row], FetchOptions(allow=tuple(settings.allow)))
    log.info("Drew the results in %s", path)
