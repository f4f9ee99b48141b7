"""Lookalike: embed an image catalogue and publish a gated, versioned FAISS index of it."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lookalike.search import Searcher


def open(source: str | Path, version: str | None = None, device: str = "cpu") -> "Searcher":
    """Open a store's live version, one of its other versions, or a downloaded copy, for searching."""
    from lookalike.search import open_source

    return open_source(str(source), version, device)
