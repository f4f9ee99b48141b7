"""Time Lookalike's embedding, from image files to stored vector parts, beside what a user would assemble.

    python benchmarks/embed.py PHOTOS --corpus small [--device cuda] [--precision fp32|int8]

Every row is timed once a round, in turn, and its median is reported. It needs only the embedding libraries, so it runs
on a bare GPU image with PYTHONPATH=src. On a CPU, OpenVINO is a peer if it can be imported. Its telemetry package
stays out with `pip install --no-deps --target FOLDER openvino`, and FOLDER on PYTHONPATH.
"""

import argparse
import itertools
import platform
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import torch
import transformers
from corpus import KINDS, image_files, make_corpus
from embed_peers import Peer, Peers

from lookalike.embedding.model_stage import batch_size
from lookalike.embedding.options import EmbedOptions, Outcome
from lookalike.embedding.pipeline import Embedder, usable_cores
from lookalike.model.checkpoint import CONFIG_FILE, read_json
from lookalike.model.forward import pick_device, pick_dtype
from lookalike.model.proof import proven_forward
from lookalike.model.reference import Reference
from lookalike.model.sources import Resolved, resolve_model
from lookalike.records.model import Precision
from lookalike.runtime.shard_slots import slot_count
from lookalike.store import parts
from lookalike.store.layout import Layout

PRODUCT, FORWARD, OPENVINO = "lookalike", "forward-only", "peer-openvino"
GPU_FILES = {"small": 200_000, "large": 8_000, "query": 20_000, "mixed": 100_000, "as-is": 200_000}
CPU_FILES_A_CORE = 240


class Product:
    """Shards in a worker's slots, each read, hashed, embedded and written as a part, as a worker does it."""

    def __init__(self, embedder: Embedder, files: list[Path], store: Layout, shard_images: int | None = None) -> None:
        self.embedder, self.store = embedder, store
        size = shard_images or min(max(len(files) // 32, 256), 8192)
        self.shards = [list(map(str, files[start : start + size])) for start in range(0, len(files), size)]
        self.busy_s: Counter[str] = Counter()
        self.vectors, self.precision = np.empty(0), embedder.precision

    def images_per_second(self) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(slot_count("embed", on_gpu=self.embedder.device.type == "cuda")) as pool:
            vectors = list(pool.map(self._shard, self.shards))
        elapsed = time.perf_counter() - started
        self.vectors = vectors[0]
        return sum(map(len, vectors)) / elapsed

    def _shard(self, addresses: list[str]) -> np.ndarray:
        result = self.embedder.embed(addresses)
        if result.reasons:
            sys.exit(f"Expected every image to be embedded, but one was rejected: {result.reasons.popitem()[1]}")
        rows = parts.new_rows(result.hashes, result.vectors, result.outcomes == Outcome.EMBEDDED, uris=addresses)
        parts.Parts(self.store, self.embedder.info.backbone).write(rows)
        self.busy_s.update(result.busy_s)
        self.precision = result.precision
        return result.vectors


def peer_rate(peer: Peer, warm_s: float, timed_s: float) -> float:
    """Images a second, once the first batches are out of the way."""
    batches, embed = peer()
    started, count = None, None
    for batch in batches:
        done = len(embed(batch).cpu())
        started = started or time.perf_counter()
        elapsed = time.perf_counter() - started
        if count is None:
            if elapsed >= warm_s:
                started, count = time.perf_counter(), 0
            continue
        count += done
        if elapsed >= timed_s:
            break
    return count / elapsed


def on_every_core(step: Callable[[], float], cores: int, seconds: float) -> float:
    """What `step` returns, summed a second, with one single-threaded caller on each core."""

    def repeat(_: int) -> float:
        with torch.no_grad():
            step()
            started, total = time.perf_counter(), 0.0
            while time.perf_counter() - started < seconds:
                total += step()
        return total / (time.perf_counter() - started)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(cores) as pool:
            return sum(pool.map(repeat, range(cores)))
    finally:
        torch.set_num_threads(threads)


def forward_only(model: Resolved, device: torch.device, precision: str, cores: int) -> Callable[[], float]:
    forward, side = (
        proven_forward(model.folder, model.info, device, precision, 2).forward,
        model.info.preprocessing.side,
    )
    pixels = torch.randint(256, (batch_size(device, cores=1), side, side, 3), device=device).byte()
    if device.type == "cpu":
        return partial(on_every_core, lambda: len(forward(pixels)), cores, 3)
    compiled = torch.compile(forward)
    return partial(peer_rate, lambda: (itertools.repeat(pixels), compiled), 1, 4)


def matmul_limits(model: Resolved, dtype: torch.dtype, cores: int) -> dict[str, Callable[[], float]]:
    """The images a second that DINOv2's multiplications alone would allow, at the speed of one big square matmul."""
    config = read_json(model.folder / CONFIG_FILE)
    width, patches = config["hidden_size"], (model.info.preprocessing.side // config["patch_size"]) ** 2
    tokens = patches + 1 + config.get("num_register_tokens", 0)
    block = tokens * ((4 + 2 * config["mlp_ratio"]) * width**2 + 2 * tokens * width)
    last_block = tokens * 3 * width**2  # Only the class token goes further.
    each = (config["num_hidden_layers"] - 1) * block + last_block + patches * 3 * config["patch_size"] ** 2 * width
    square = torch.randn(1024, 1024).to(dtype)
    products = {"limit-torch-matmul": lambda: square @ square}
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(square, len(square))
        products["limit-onednn-matmul"] = lambda: torch.ops.mkldnn._linear_pointwise(
            square, packed, None, "none", [], ""
        )
    return {
        name: partial(on_every_core, lambda product=product: len(product()) ** 3 / each, cores, 1)
        for name, product in products.items()
    }


def run(args: argparse.Namespace, scratch: Path) -> None:
    device, cores = pick_device(args.device), usable_cores()
    dtype, on_gpu = pick_dtype(device, args.precision), device.type == "cuda"
    count = args.count or (GPU_FILES[args.corpus] if on_gpu else CPU_FILES_A_CORE * cores)
    if args.corpus == "as-is":
        files = image_files(args.photos)[:count]
    else:
        files = make_corpus(args.photos, args.corpus, count, scratch / "corpus")
    model = resolve_model(args.model, None, scratch)
    hardware = f"{torch.cuda.get_device_name(device) if on_gpu else platform.machine()}, {cores} cores"
    kilobytes = statistics.mean(path.stat().st_size for path in files[:1000]) / 1000
    print(f"{args.model} on {hardware}, torch {torch.__version__}")
    print(f"{len(files):,} {args.corpus} files of {kilobytes:,.0f} KB on average", flush=True)

    started = time.perf_counter()
    with ExitStack() as stack:
        embedder = stack.enter_context(Embedder(model.folder, EmbedOptions(args.device, precision=args.precision)))
        embedder.embed([str(files[0])])
        print(f"first vector, in {embedder.precision}, {time.perf_counter() - started:.2f} s after the imports")
        product, peers = (
            Product(embedder, files, Layout(str(scratch / "store"))),
            Peers(model.folder, files, device, cores),
        )
        rows = {PRODUCT: product.images_per_second}
        if not on_gpu and args.precision != "fp32":
            exact = stack.enter_context(Embedder(model.folder, EmbedOptions(args.device, precision="fp32")))
            rows[f"{PRODUCT}-fp32"] = Product(exact, files, product.store).images_per_second
        offered = peers.on_gpu() if on_gpu else peers.on_cpu(dtype == torch.bfloat16)
        if missing := set(args.only or ()) - set(offered):
            sys.exit(f"Expected one of the peers {', '.join(offered)}, found {min(missing)}. Is it installed?")
        for name, peer in offered.items():
            if not args.only or name in args.only:
                rows[name] = partial(peer_rate, peer, *((4, 8) if on_gpu else (1, 8) if name == OPENVINO else (0, 4)))
        rows[FORWARD] = forward_only(model, device, args.precision, cores)
        if not on_gpu and model.info.family == "dinov2" and embedder.precision != "int8":
            rows |= matmul_limits(model, dtype, cores)
        rates: dict[str, list[float]] = {name: [] for name in rows}
        for _, name in itertools.product(range(args.rounds), rows):
            rates[name].append(rows[name]())

    ours = statistics.median(rates[PRODUCT])
    print(f"\n{'row':26}{'images/s':>10}{'lookalike / row':>17}  rounds")
    for name, found in rates.items():
        median = statistics.median(found)
        print(f"{name:26}{median:10,.1f}{ours / median:17.2f}  {' '.join(f'{rate:,.1f}' for rate in found)}")
    checked = files[: min(len(product.vectors), 512 if on_gpu else 32)]
    reference = torch.from_numpy(Reference(model.folder).images([path.read_bytes() for path in checked]))
    cosine = torch.cosine_similarity(torch.from_numpy(product.vectors[: len(reference)]).float(), reference)
    print(f"\ncosine with transformers fp32, {len(cosine)} images: mean {cosine.mean():.5f}, min {cosine.min():.5f}")
    print(f"the last shard ran in {product.precision}")
    print("busy seconds:", ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in product.busy_s.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of photos to make the corpus from")
    kinds = "; ".join(f"{kind}: {what}" for kind, what in KINDS.items())
    parser.add_argument("--corpus", choices=[*KINDS, "as-is"], default="small", help=f"{kinds}; as-is: the folder")
    parser.add_argument("--count", type=int, help="files in the corpus (by default, enough for about ten seconds)")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=get_args(Precision), default="auto", help="int8 times auto as well")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", metavar="PEER", help="time only these peers")
    parser.add_argument("--scratch", type=Path, help="where to put the corpus: up to 25 GB on a GPU")
    args = parser.parse_args()
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch, torch.no_grad():
        run(args, Path(scratch))


if __name__ == "__main__":
    main()
