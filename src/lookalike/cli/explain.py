"""The command that says why an item is, or isn't, found."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

import lookalike
from lookalike.cli.options import with_settings
from lookalike.cli.output import print_json, print_table, say
from lookalike.errors import UsageError
from lookalike.io.locations import absolute
from lookalike.progress import counted, dated
from lookalike.settings import Settings
from lookalike.store.store import Store

if TYPE_CHECKING:
    from lookalike.history.explaining import Explanation, Item
    from lookalike.history.ranking import Ranking

_SHOWN = 20
_INDEXED = "live", "stale", "renamed"


@with_settings("device")
def explain(
    settings: Settings,
    store: Annotated[str, typer.Argument(metavar="STORE", help="A store's folder, prefix or URL.")],
    name: Annotated[str, typer.Argument(metavar="ID_OR_LABEL", help="An item's id, label or image address.")],
    image: Annotated[str | None, typer.Option(metavar="PHOTO", help="Also say where it ranks for this photo.")] = None,
) -> None:
    """Say whether an item or a product is live, stale, rejected or gone, and where it ranks for a photo."""
    from lookalike.history import explaining

    if not name.strip():
        raise UsageError("Expected an id or a label to explain, and found nothing.")
    found = explaining.explain(Store(absolute(store)), name.encode(errors="replace").decode())
    ranking = None
    if image and found.version:
        from lookalike.history.ranking import rank

        searcher = lookalike.open(store, found.version, settings.device)
        ranking = rank(searcher, [item.id for item in found.items if item.state in _INDEXED], image)
    if settings.json_output:
        places = ranking.places if ranking else {}
        items = [vars(item) | (vars(places[item.id]) if item.id in places else {}) for item in found.items]
        results = {"results": [hit.as_dict() for hit in ranking.first]} if ranking else {}
        return print_json(vars(found) | {"items": items} | results)
    _print_items(found)
    return _print_ranking(ranking) if ranking else None


def _print_items(found: Explanation) -> None:
    live = f"The live version is {found.version}." if found.version else "No version is live."
    if not found.items:
        since = f", or had it at any time since {dated(found.looked_back_to)}" if found.looked_back_to else ""
        say(f"No item has the id, label or address {found.name}{since}. {live}")
        say("Check that the catalogue lists it, that it is published there, and `lookalike status`.")
        if found.similar:
            say(f"Similar names: {', '.join(found.similar)}")
        return
    states = ", ".join(f"{count:,} {state}" for state, count in Counter(it.state for it in found.items).items())
    say(f"{found.name} has {counted(len(found.items), 'item')}: {states}. {live}")
    shown = sorted(found.items, key=lambda item: item.state == "live")[:_SHOWN]
    print_table((f"  {item.id}", item.state, _why(item)) for item in shown)
    if len(found.items) > _SHOWN:
        say(f"  and {len(found.items) - _SHOWN:,} more, which --json lists")


def _why(item: Item) -> str:
    since = f"since {dated(item.since)}" if item.since else None
    why = {
        "live": f"with the label {item.label}" if item.label else None,
        "stale": f"keeps an earlier vector, as its image {item.reason}",
        "waiting": f"in {item.version}, which was {item.reason}",
        "renamed": f"live, and now has the label {item.label} and the address {item.uri}",
        "gone": f"rejected ({item.reason}), and has left the catalogue" if item.reason else "left the catalogue",
    }.get(item.state, item.reason)
    return ": ".join(filter(None, [since, why]))


def _print_ranking(ranking: Ranking) -> None:
    from lookalike.history.ranking import DEPTH, PAGE

    say()
    if ranking.places:
        best, place = next(iter(ranking.places.items()))
        rank = f"ranks {place.rank:,}" if place.rank else f"is not among the first {DEPTH:,}"
        say(f"For that photo, {best} {rank}, with a score of {place.score:.3f}.")
        if place.is_missed:
            say(f"A search for {PAGE} misses it only because the index is approximate. Raise min_index_recall.")
    else:
        say("It is not in the index, so no photo finds it.")
    rows = ([place, f"{hit.score:.3f}", hit.id, hit.label] for place, hit in enumerate(ranking.first[:5], 1))
    print_table(rows, ["rank", "score", "id", "label"])
