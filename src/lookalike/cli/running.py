"""Calling a flow from a command. Prefect is imported only here, when one is about to run."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType

from lookalike.io.locations import is_local
from lookalike.settings import Settings

# Packaging and the gate run the reference, so every run that embeds needs all of these.
_FOR_EMBEDDING = "lookalike.embedding.pipeline", "transformers.modeling_utils", "transformers.image_processing_utils"
_FILES_TO_GO_BY = 32


def prefect_flows(settings: Settings) -> ModuleType:
    """`lookalike.flows`, with a server ready and Prefect's own log silenced: a command reports for itself."""
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_SERVER_LOGGING_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_EXTRA_LOGGERS", "")
    # These are not under Prefect's own log, and count their queues at exit.
    for name in "EventsWorker", "APILogWorker":
        logging.getLogger(name).setLevel(logging.ERROR)
    settings.location("store")

    def import_what_is_needed() -> None:
        for name in "lookalike.flows", *(_FOR_EMBEDDING if _is_sure_to_embed(settings) else ()):
            import_module(name)

    with _importing():
        from lookalike.runtime.server import launch

        launch(meanwhile=import_what_is_needed)
        from lookalike import flows
        from lookalike.images.decoding import own_process

    own_process()
    return flows


def _is_sure_to_embed(settings: Settings) -> bool:
    """Whether this is a first run on local images. Others may not need torch, and only their plan can tell."""
    if not settings.catalogue:
        return False
    store, catalogue = settings.location("store"), settings.location("catalogue")
    if not (is_local(store) and is_local(catalogue)) or Path(store).exists() or not Path(catalogue).exists():
        return False
    files = [Path(catalogue), *islice(Path(catalogue).rglob("*"), _FILES_TO_GO_BY)]
    return not any(path.suffix.lower() == ".parquet" for path in files)  # Only Parquet can bring its own vectors.


@contextmanager
def _importing() -> Iterator[None]:
    """Spare the collector the libraries' million objects, which it would walk again and again, and at exit."""
    if "lookalike.flows" in sys.modules:
        yield
        return
    atexit.register(_leave_quickly)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _leave_quickly() -> None:
    gc.freeze()
    if "triton" in sys.modules:
        # It would list all that was frozen as leaks, after the last line of Python has run.
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
