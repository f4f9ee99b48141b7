import pyarrow.parquet as pq
import pytest

from lookalike.catalogue.listing import list_catalogue
from lookalike.settings.catalogue import CatalogueSettings


class Items(list):
    def of(self, *names):
        return [row[names[0]] if len(names) == 1 else tuple(row[name] for name in names) for row in self]


@pytest.fixture
def read(tmp_path_factory):
    """`read(location, **settings)` gives the rows of a catalogue's listing, with the Listing as `.listing`."""

    def read(location, exclude=(), on_vectors=None, **settings):
        scratch = tmp_path_factory.mktemp("it's [scratch]")
        options = {"exclude": exclude, "memory_bytes": 2**30, "on_vectors": on_vectors}
        listing = list_catalogue(str(location), CatalogueSettings(**settings), scratch, **options)
        items = Items(pq.read_table(listing.path).to_pylist())
        items.listing = listing
        assert listing.count == len(set(items.of("id"))) == len(items)
        assert list(scratch.iterdir()) == [listing.path]
        return items

    return read


@pytest.fixture
def table(tmp_path):
    """`table(text)` writes a table beside a.jpg, b.jpg and c.jpg."""
    for name in "abc":
        (tmp_path / f"{name}.jpg").write_bytes(name.encode())

    def write(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write
