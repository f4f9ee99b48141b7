"""The `demo` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import lookalike
from lookalike.cli.building import build_and_report
from lookalike.cli.options import Model, with_settings
from lookalike.cli.output import say
from lookalike.cli.reading import print_hits
from lookalike.errors import UsageError
from lookalike.settings import Settings

if TYPE_CHECKING:
    from lookalike.search import Hit

_MARKER = ".lookalike-demo"


@with_settings("index", "device")
def demo(
    settings: Settings,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where the pictures and the store go.")] = Path(
        "demo"
    ),
    model: Model = None,
) -> None:
    """Draw a small labelled catalogue, reindex it and search it."""
    from lookalike.demo import draw_catalogue

    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / _MARKER).exists():
        if any((folder / name).exists() for name in ("catalogue.csv", "queries.csv", "images", "queries", "store")):
            raise UsageError(f"The demo would overwrite files in {folder}. Name an empty folder.")
        (folder / _MARKER).touch()
    drawn = draw_catalogue(folder)
    store = folder / "store"
    places: dict[str, Any] = {"catalogue": str(drawn.catalogue), "queries": str(drawn.queries), "store": str(store)}
    # A settings file in the working folder describes the user's own catalogue, not this one.
    kept = {name: getattr(settings, name) for name in ("index", "device", "model", "json_output")}
    build_and_report(Settings(**places, **kept), "reindex", model, None)
    if not settings.json_output:
        query = min((folder / "queries").rglob("*.jpg"))
        say()
        say(f"$ lookalike search {store} --image {query} -k 5")
        print_hits(cast("list[Hit]", lookalike.open(store).search(query, k=5)))
