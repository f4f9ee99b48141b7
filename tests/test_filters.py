"""`where` and `--where` on a table of items, against answers worked out by hand."""

from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lookalike.errors import UsageError
from lookalike.search import filters as filtering
from lookalike.search.clauses import parse_where
from lookalike.search.filters import Filters
from lookalike.store.item_table import ItemTable

COLUMNS = {
    "id": ["7", "007", "8", "9007199254740993", "x"],
    "label": ["a", "a", "b", None, "c"],
    "category": [None] * 5,
    "brand": ["Acme", "O'Neil, Inc", "", None, "x' OR 1=1 --"],
    "price": ["66.50 EUR", "1.299,00 €", "19,99 EUR", None, "n/a"],
    "made in": ["DE", "DE", "FR", "FR", "in"],
    "weight": ["1", "2.50", "-3", "1e2", None],
    "sale": [19.99, 50.0, None, 50.5, 0.0],
    "stock": [0, 3, None, 12, 3],
    "new": ["true", "False", "TRUE", None, "false"],
    "sold": ["1", "0", "Yes", "no", None],
    "sku": ["AB-1", "AB-2", "AB-3", "AB-4", "AB-5"],
    "title": ["Phone 12", "Phone 13", "Phone 14", "Case", "Cable"],
    "size": ["S", "M", "L", "42", "44"],
    "net": ["500 g", "1 kg", None, None, None],
    "paid": ["$5", "6 USD", "€7", None, None],
    "span": ["10-20", "5", None, None, None],
    "code": ["7", "007", "0", "0.50", "070"],
    "path": ["Home and Garden > Tools", "Food, Drink > Tea", "Food", "@home", "None"],
    "catalogue_rank": ["1", "2", "3", "4", "4"],
    "catalogue_score": ["1"] * 5,
    "doubt": ["1,299", "5", None, None, None],
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("items") / "items.parquet"
    pq.write_table(pa.table(COLUMNS | {"category": pa.nulls(5, pa.string())}), path, row_group_size=2)
    return ItemTable(path)


@pytest.fixture(scope="module")
def filters(table):
    index = SimpleNamespace(count=5, dim=1, k_factor=1, decode=lambda rows: np.ones((len(rows), 1), np.float32))
    return Filters(table, index)


def rows(filters, where):
    among = filters.select(where)
    return among.rows().tolist() if among.count < 5 else [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"label": "a"}, [0, 1]),
        ({"label": ["b", "c", "absent"]}, [2, 4]),
        ({"label": {"b", "c"}}, [2, 4]),
        ({"label": np.array(["b", "c"])}, [2, 4]),
        ({"label": pa.chunked_array([["b"], ["c"]])}, [2, 4]),
        ({"label": []}, []),
        ({"label": None}, [3]),
        ({"label": {"ne": "a"}}, [2, 3, 4]),
        ({"label": {"not_in": ["a", None]}}, [2, 4]),
        ({"label": {"not_in": []}}, [0, 1, 2, 3, 4]),
        ({"category": "mug"}, []),
        ({"category": {"gte": 1}}, []),
        ({"id": 7}, [0]),
        ({"id": "007"}, [1]),
        ({"id": torch.tensor([7, 8])}, [0, 2]),
        ({"id": [np.int64(8), 7.0]}, [0, 2]),
        ({"id": 9007199254740993}, [3]),
        ({"id": 9007199254740992}, []),
        ({"brand": "x' OR 1=1 --"}, [4]),
        ({"brand": "acme"}, []),
        ({"brand": None}, [2, 3]),
        ({"brand": {"ne": None}}, [0, 1, 4]),
        ({"price": {"lte": 66.5}}, [0, 2]),
        ({"price": {"lt": Decimal("66.5")}}, [2]),
        ({"price": {"gt": 50, "lte": "1299"}}, [0, 1]),
        ({"price": {"lte": np.float32(19.99)}}, [2]),
        ({"price": {"gte": torch.tensor(19.99), "lte": torch.tensor(19.99)}}, [2]),
        ({"price": 66.5}, [0]),
        ({"price": "n/a"}, [4]),
        ({"price": {"lte": 100}, "label": "a"}, [0]),
        ({"weight": {"gte": 2.5}}, [1, 3]),
        ({"weight": [2.5, -3]}, [1, 2]),
        ({"weight": "2.5"}, []),
        ({"sale": {"lte": 50}}, [0, 1, 4]),
        ({"sale": 0}, [4]),
        ({"sale": [float("nan"), "50"]}, [1, 2]),
        ({"stock": {"gt": 0}}, [1, 3, 4]),
        ({"stock": {"ne": 3}}, [0, 2, 3]),
        ({"new": True}, [0, 2]),
        ({"new": 1}, []),
        ({"sold": True}, [0, 2]),
        ({"sold": {"ne": False}}, [0, 2, 4]),
        ({"new": np.False_}, [1, 4]),
        ({"size": 42}, [3]),
        ({"code": [7, 70]}, [0]),
        ({"code": [0, 0.5]}, [2, 3]),
        ({"rank": {"gt": 2}}, [2, 3, 4]),
    ],
)
def test_a_filter_keeps_these_rows(filters, where, expected):
    assert rows(filters, where) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"colour": "red"}, "no column 'colour'. It has: id, uri, label"),
        ({"score": {"gt": 0.5}}, "no column 'score'"),
        ({"brand": {"lte": 5}}, "A range needs numbers.*'brand' holds words"),
        ({"sku": {"lte": 5}}, "words, such as 'AB-1'"),
        ({"title": {"lte": 5}}, "words, such as 'Phone 12'"),
        ({"size": {"lte": 43}}, "words, such as 'S'"),
        ({"net": {"lte": 5}}, "mixes units.*'500 g' and '1 kg'"),
        ({"paid": {"lte": 5}}, "mixes units.*'6 USD' and '€7'"),
        ({"span": {"lte": 5}}, "'10-20', which isn't one number"),
        ({"doubt": {"lte": 5}}, "decimals or for thousands"),
        ({"price": {"lte": "cheap"}}, "must be a number, not 'cheap'"),
        ({"price": {"lte": float("nan")}}, "must be a number"),
        ({"price": {"lte": 10**400}}, "too large"),
        ({"price": {"below": 5}}, "among eq, in, ne"),
        ({"price": {}}, "among eq, in, ne"),
        ({"sale": "cheap"}, "holds numbers"),
        ({"label": [["a"]]}, "Expected text, numbers or None"),
        ({"label": "\ud800"}, "Unicode"),
        ("price<=50", "a dict"),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused(filters, where, message):
    with pytest.raises(UsageError, match=message):
        filters.select(where)


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        (["price<=66.50"], [0, 2]),
        (["price > 20", "price<2000", "price<100"], [0]),
        (["price=66.5"], [0]),
        (["id=007"], [1]),
        (["id=9007199254740993"], [3]),
        (["label=b", "label == c"], [2, 4]),
        (["label!=a", "label!="], [2, 4]),
        (["brand=O'Neil, Inc"], [1]),
        (["brand='Acme'"], [0]),
        (["brand=x' OR 1=1 --"], [4]),
        (['brand in Acme, "O\'Neil, Inc"'], [0, 1]),
        (["label not in ('a', 'b')"], [3, 4]),
        (["made in = FR"], [2, 3]),
        (["made in in FR,DE"], [0, 1, 2, 3]),
        (["stock in 3,12", "sale>=50"], [1, 3]),
        (["code=7"], [0]),
        (["code not in 7,70"], [1, 2, 3, 4]),
        (["label NOT IN('a', 'b')"], [3, 4]),
        (["label in {b,c}"], [2, 4]),
        (["label in b\nc"], [2, 4]),
        (["brand in ('Acme', 'Acme, Inc')", '"made in"=DE'], [0]),
        (["path not in ('Food, Drink', 'Tea')", "path!='Food,None'"], [0, 1, 2, 3, 4]),
        (["path=Home and Garden > Tools", "path=Food, Drink > Tea", "path=@home", "path=None"], [0, 1, 3, 4]),
    ],
)
def test_the_commands_clauses_keep_these_rows(filters, table, clauses, expected):
    assert rows(filters, parse_where(clauses, table)) == expected


@pytest.mark.parametrize("clause", ["price", "=5", "price=<5", "price<>5", "price<=", "price<=cheap", "id!==7"])
def test_a_clause_that_makes_no_sense_is_refused(table, clause):
    with pytest.raises(UsageError):
        parse_where([clause], table)


@pytest.mark.parametrize(
    ("clause", "message"),
    [
        ("brand!=Acme and price<=50", "one test in each"),
        ("brand=Acme,rank > 2", "one test in each"),
        ("label not in a OR stock in 3,12", "one test in each"),
        ("brand!='Acme' and label!='a'", "one test in each"),
        ("label!='a','b'", "'label not in a,b'"),
        ("label!=a,b", "'label not in a,b'"),
        ("stock=[3, 12]", "'stock in a,b'"),
        ("label!=@sold-out.txt", "'label not in @FILE'"),
        ("brand!=NULL", "blank is written as 'brand!='"),
    ],
)
def test_a_clause_that_would_keep_all_or_nothing_by_mistake_is_refused(table, clause, message):
    with pytest.raises(UsageError, match=message):
        parse_where([clause], table)


def test_a_list_comes_from_a_file_as_a_spreadsheet_saves_it(filters, table, tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfb\r\n\r\nc \r\n")
    assert rows(filters, parse_where([f"label in @{tmp_path}/labels.txt"], table)) == [2, 4]


def test_a_long_list_is_matched_once_until_it_changes(filters):
    labels = [f"absent-{number}" for number in range(100_000)]
    labels[70_000] = "b"
    first = filters.select({"label": labels})
    assert first.rows().tolist() == [2] and filters.select({"label": list(labels)}) is first
    labels[70_000] = "c"
    assert rows(filters, {"label": labels}) == [4]


def test_remembered_filters_stay_within_their_budget(filters):
    first = filters.select({"sale": {"lte": 1}})
    for bound in range(filtering._REMEMBERED_BYTES // filtering._LEAST_BYTES):
        filters.select({"sale": {"lte": 2 + bound}})
    assert filters.select({"sale": {"lte": 1}}) is not first
