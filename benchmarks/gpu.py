"""Run the CUDA tests and every GPU benchmark in ten minutes, writing the figures to a JSON file as they come.

    python -m benchmarks.gpu --output gpu.json [--photos FOLDER] [--model FOLDER]

It runs from a copy of the repository, with no installation, Prefect or network. Each row is a process of its own, so
one that fails or hangs costs only itself. A row whose packages are missing is skipped, and says which.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STRONGEST_PEER = "peer-nvjpeg-3-threads"
ROW_LIMIT_S = 150


class Row(NamedTuple):
    command: tuple[str, ...]
    needs: tuple[str, ...]


def measure(*arguments: str, needs: tuple[str, ...] = ()) -> Row:
    return Row((str(ROOT / "benchmarks/gpu_rows.py"), *arguments), needs)


def tests(paths: list[str], names: str, needs: tuple[str, ...] = ()) -> Row:
    return Row(("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths, "-k", names), ("pytest", *needs))


def peer(name: str, *inputs: str) -> Row:
    return measure("peer", name, *inputs, needs=("torchcodec",) if "nvjpeg" in name or "cpu-decode" in name else ())


# What matters most comes first, in case the time runs out.
ROWS = {
    "inputs": measure("inputs"),
    "lookalike": measure("product"),
    STRONGEST_PEER: peer(STRONGEST_PEER),
    "cuda-tests": tests(
        [f"tests/embedding/test_{name}.py" for name in ("jpeg_lane", "models", "reference")],
        "on_cuda or kernel_matches or vectors_match or real_model",
    ),
    "every-family-tests": tests(["tests/embedding/test_cuda.py"], "cuda"),
    "lookalike-no-nvjpeg": measure("product", "model", "small", "no-nvjpeg"),
    "peer-dataloader-fp16": peer("peer-dataloader-fp16"),
    "spot-checks": measure("spot_check_cost"),
    "base/lookalike": measure("product", "base"),
    f"base/{STRONGEST_PEER}": peer(STRONGEST_PEER, "base"),
    "k-means": measure("k_means", needs=("faiss",)),
    "search": measure("search", needs=("faiss",)),
    "faiss-tests": tests(["tests/index/test_gpu.py"], "on_cuda", ("faiss", "pydantic", "pydantic_settings")),
    "forward-only": measure("forward"),
    "large/lookalike": measure("product", "model", "large"),
    f"large/{STRONGEST_PEER}": peer(STRONGEST_PEER, "model", "large"),
    "peer-cpu-decode-compiled": peer("peer-cpu-decode-compiled"),
    "peer-nvjpeg-compiled": peer("peer-nvjpeg-compiled"),
    "peer-loop-fp32": peer("peer-loop-fp32"),
}


def run_row(row: Row, work: Path, environment: dict[str, str], limit_s: float) -> dict[str, Any]:
    if missing := [name for name in row.needs if not importlib.util.find_spec(name)]:
        return {"status": "skipped", "why": f"needs {', '.join(missing)}"}
    if limit_s < 1:
        return {"status": "skipped", "why": "no time left"}
    started, figures = time.monotonic(), work / "figures.jsonl"
    figures.write_text("")
    with (work / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *row.command], cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
        )
        try:
            status = "failed" if process.wait(limit_s) else "ok"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its DataLoader's and its compiler's workers.
            process.wait()
    result: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - started, 1)}
    for line in figures.read_text().splitlines():
        result |= json.loads(line)
    if said := (work / "output").read_text(errors="replace").strip():
        result["output"] = said[-(1500 if status == "ok" else 8000) :].splitlines()
    return result


def ratios(rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Lookalike's rate over each peer's, on the same model and files."""
    rates = {name: row["images_per_s"] for name, row in rows.items() if "images_per_s" in row}
    found = {}
    for name, rate in rates.items():
        group, is_peer, _ = name.partition("peer-")
        if is_peer and f"{group}lookalike" in rates:
            found[name] = round(rates[f"{group}lookalike"] / rate, 2)
    return found


def environment_for(args: argparse.Namespace, work: Path) -> dict[str, str]:
    settings = {"work": work, "device": args.device, "tiny": args.tiny, "photos": args.photos, "model": args.model}
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GPU_BENCHMARK": json.dumps(settings, default=lambda path: str(path.resolve())),
    }
    if args.model:
        environment["TEST_MODEL_DIR"] = str(args.model.resolve())
    if args.tiny:
        environment["TORCHDYNAMO_DISABLE"] = "1"
    return environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--photos", type=Path, help="photos to crop the files from (by default, drawn textures)")
    parser.add_argument("--model", type=Path, help="a DINOv2-S folder (by default, seeded random weights)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=9.5, help="rows that don't fit are cut short or skipped")
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose figures mean nothing")
    args = parser.parse_args()

    deadline, rows = time.monotonic() + 60 * args.minutes, {}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        environment = environment_for(args, Path(work))
        for name, row in ROWS.items():
            if args.only and name not in ("inputs", *args.only):
                continue
            rows[name] = run_row(row, Path(work), environment, min(ROW_LIMIT_S, deadline - time.monotonic()))
            args.output.write_text(json.dumps({"lookalike_over": ratios(rows), "rows": rows}, indent=2) + "\n")
            shown = [f"{key} {value}" for key, value in rows[name].items() if key not in ("status", "output")]
            print(f"{name}: {rows[name]['status']}", *shown, *rows[name].get("output", [])[-1:], sep="; ", flush=True)
            if rows["inputs"]["status"] != "ok":
                sys.exit(1)
    sys.exit(any(row["status"] in ("failed", "timed out") for row in rows.values()))


if __name__ == "__main__":
    main()
