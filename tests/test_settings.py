import os

import pytest

from lookalike.errors import UsageError
from lookalike.settings import Settings, load_settings
from tests.support.runs import command


@pytest.fixture
def config(tmp_path):
    return tmp_path / "lookalike.toml"


def test_options_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text("index = 'ivf'\nkeep = 2\nseed = 3\njson = true\n")
    monkeypatch.setenv("LOOKALIKE_KEEP", "7")
    monkeypatch.setenv("LOOKALIKE_SEED", "8")
    monkeypatch.setenv("LOOKALIKE_KEEP_COLUMNS", "price, title")
    settings = load_settings(config, seed="9")
    assert (settings.index, settings.keep, settings.seed, settings.json_output) == ("ivf", 7, 9, True)
    assert settings.keep_columns == ["price", "title"]


def test_json_is_a_setting_like_any_other(config, monkeypatch):
    config.write_text("json = true\n")
    assert not load_settings(config, json_output=False).json_output
    monkeypatch.setenv("LOOKALIKE_JSON", "false")
    assert not load_settings(config).json_output
    assert load_settings(config, json_output=True).json_output


def test_a_file_saved_on_windows_reads_like_a_clean_one(config):
    config.write_bytes(b"\xef\xbb\xbfStore = 'out'\r\nsearch-memory = '2 GB'\r\nsince = 2026-05-01\r\n")
    settings = load_settings(config)
    assert (settings.store, settings.search_memory) == (str(config.parent / "out"), 2 * 10**9)
    assert settings.since.isoformat() == "2026-05-01T00:00:00+00:00"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("catalog = 'x'", "did you mean catalogue"),
        ("index = 'annoy'", "ivfpq"),
        ("min_index_recall = 95", "min_index_recall"),
        ("[gate]\nmax_vanished = 0.1", "no sections"),
        ("store = out", "line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(config, text, message):
    config.write_text(text)
    with pytest.raises(UsageError, match=message):
        load_settings(config)


def test_signatures_stay_out_of_what_prefect_records():
    assert "s3cret" not in Settings(catalogue="https://shop.example/feed.csv?Signature=s3cret").model_dump_json()


@pytest.mark.parametrize("arguments", [["reindex"], ["reindex", "--index", "annoy"], ["search", "x"], ["nonsense"]])
def test_wrong_usage_exits_with_2(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command(*arguments, status=2).err
    assert os.listdir(tmp_path) == []
