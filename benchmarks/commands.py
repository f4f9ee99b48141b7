"""Time the commands and the Python interface as users call them, on a catalogue of drawings.

    python benchmarks/commands.py --images 5000 [--model FOLDER]

An unchanged night is timed in turn with an empty Prefect flow, on the embedded server and on a running one.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import faiss
import numpy as np

import lookalike
from lookalike.demo import draw_catalogue

EMPTY_FLOW = [sys.executable, "-c", "from prefect import flow\n@flow\ndef empty(): pass\nempty()"]


def call(command: list) -> None:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode not in (0, 3):
        sys.exit(done.stderr)


def cli(*arguments: object) -> Callable[[], None]:
    return partial(call, [sys.executable, "-m", "lookalike", *arguments])


def show(rows: dict[str, Callable[[], object]], rounds: int = 1) -> None:
    """Print each row's median time, taking the rows in turn."""
    times: dict[str, list[float]] = {name: [] for name in rows}
    for _ in range(rounds):
        for name, action in rows.items():
            started = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - started)
    for name, seconds in times.items():
        print(f"{name:52} {statistics.median(seconds):9.3f} s", flush=True)


@contextmanager
def running_server() -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
    try:
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{os.environ['PREFECT_API_URL']}/health"):
                break
            time.sleep(0.2)
        yield
    finally:
        del os.environ["PREFECT_API_URL"]
        server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--model", default="facebook/dinov2-small")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.pop("PREFECT_API_URL", None)
        os.environ.update(PREFECT_HOME=f"{scratch}/prefect", PREFECT_SERVER_ANALYTICS_ENABLED="false", DO_NOT_TRACK="1")
        os.environ.update(LOOKALIKE_MODEL=options.model, PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="180")
        labels = min(max(options.images // 10, 2), 100)
        drawn = draw_catalogue(folder / "shop", labels=labels, per_label=options.images // labels)
        store, photo = folder / "store", min((folder / "shop" / "images").rglob("*.jpg"))
        where = (drawn.catalogue, "--store", store)
        call(EMPTY_FLOW)  # Creates Prefect's database.

        show({"reindex, first run": cli("reindex", *where)})
        night = {"an empty flow": partial(call, EMPTY_FLOW), "reindex, unchanged": cli("reindex", *where)}
        show({f"{name}, embedded server": action for name, action in night.items()}, 3)
        with running_server():
            show({f"{name}, running server": action for name, action in night.items()}, 3)
            show(
                {
                    "reindex --index ivf, running server": cli("reindex", *where, "--index", "ivf"),
                    "backfill, nothing left, running server": cli("backfill", *where),
                    "finetune --train head --rollout, running server": cli(
                        "finetune", *where, "--train", "head", "--rollout", "--accept", "rollout"
                    ),
                    "rollback": cli("rollback", store),
                    "prune, running server": cli("prune", store, "--grace-days", 0),
                    "download": cli("download", store, folder / "copy"),
                    "evaluate": cli("evaluate", store, "--queries", drawn.queries),
                    "duplicates": cli("duplicates", store),
                }
            )
        searcher = lookalike.open(store)
        quick = {
            "--help": cli("--help"),
            "versions": cli("versions", store),
            "reindex --dry-run": cli("reindex", *where, "--dry-run"),
            "download, nothing new": cli("download", store, folder / "copy"),
            "search --id": cli("search", store, "--id", searcher.items["id"][0].as_py()),
            "search --image": cli("search", store, "--image", photo),
        }
        show(quick, 3)

        vectors = searcher.index.reconstruct(np.arange(10_000) % searcher.index.count)
        raw = faiss.read_index(str(searcher.folder / "index.faiss"))
        batch = {
            "10,000 vectors, raw FAISS": lambda: raw.search(vectors, 10),
            "10,000 vectors, lookalike.open(...).search": lambda: searcher.search(vector=vectors),
            "the same, and making every Hit": lambda: list(searcher.search(vector=vectors)),
            "one image, model loaded": lambda: searcher.search(photo),
        }
        show(batch, 9)


if __name__ == "__main__":
    main()
