import pyarrow as pa
import pytest

from lookalike.quality.products import products_named

ITEMS = pa.table({"id": ["mug/red", "7", "8", "101"], "label": ["mug", "5", "5", None]})


@pytest.mark.parametrize(
    ("names", "products"),
    [
        (["mug", "mug/red", "vase", None], ["mug", "mug", None, None]),
        (["101.0", "5.0", None], ["101", "5", None]),
        (["7", "8.0"], ["5", "5"]),
        (["5", "7"], ["5", None]),
        ([None], [None]),
    ],
    ids=["label or id", "as pandas writes numbers", "numbered items", "an unsold product's number", "blank"],
)
def test_a_name_means_a_product_or_an_item_of_one(names, products):
    assert products_named(pa.chunked_array([names], pa.string()), ITEMS).to_pylist() == products
