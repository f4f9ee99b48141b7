import pyarrow as pa
import pytest

from lookalike.store import text_places
from lookalike.store.text_places import SCANS, TextPlaces

PIECES = [["a", "", "é"], [], ["A", "a ", "7", "a\0b", "靴"]]
TEXTS = [text for piece in PIECES for text in piece]


def column(read, kind):
    def piece(number):
        read.append(number)
        texts = PIECES[number]
        return pa.chunked_array([texts[:1], texts[1:]], kind)

    return TextPlaces(piece, [0, 3, 3, 8])


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("hashed", [hash, len], ids=["hashes", "all-colliding"])
def test_answers_are_the_same_before_and_after_hashing(monkeypatch, kind, hashed):
    monkeypatch.setattr(text_places, "hash", hashed, raising=False)
    monkeypatch.setattr(text_places, "_HASHED_AT_ONCE", 2)
    places = column([], kind)
    for _ in range(SCANS):
        assert places.find(["b", *TEXTS, "a", "07"]) == {text: place for place, text in enumerate(TEXTS)}
        assert [places.find(texts) for texts in (["靴"], ["e"], [])] == [{"靴": 7}, {}, {}]


def test_one_look_up_reads_no_further_than_it_must_and_many_stop_scanning():
    read = []
    places = column(read, pa.string())
    assert (places.find(["é"]), read) == ({"é": 2}, [0])
    for _ in range(SCANS):
        places.find(["7"])
    read.clear()
    assert (places.find(["7", "absent"]), read) == ({"7": 5}, [2])
