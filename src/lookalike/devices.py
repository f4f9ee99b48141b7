"""Which device a name stands for, and why a GPU can't be used when it can't."""

import os
import warnings
from functools import cache
from pathlib import Path

from lookalike.errors import UsageError
from lookalike.progress import log

DRIVER_FILES = Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1")
_BUILDS = "https://pytorch.org/get-started/locally"


@cache
def resolve_device(name: str) -> str:
    """`cpu`, or a CUDA device that has run a kernel. Without an NVIDIA driver, `auto` doesn't import torch."""
    if name == "cpu" or (name == "auto" and not _gpu_expected()):
        return "cpu"
    device = "cuda" if name == "auto" else name
    if not (problem := _problem_with(device)):
        return device
    if name != "auto":
        raise UsageError(f"Expected a usable GPU for --device {name}, but {problem}, or use --device cpu.")
    log.warning("Running on the CPU. This machine has an NVIDIA driver, but %s, or say --device cpu.", problem)
    return "cpu"


def _gpu_expected() -> bool:
    # Schedulers hide the GPUs from a job that was given none.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(path.exists() for path in DRIVER_FILES)


def _problem_with(device: str) -> str | None:
    """What is wrong and then what to do, without a full stop."""
    import torch

    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build ({_BUILDS})"
    # torch gives its reasons as warnings.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            why = _first_sentence(warned[0].message) if warned else "it finds no GPU"
            return (
                f"torch can't start CUDA {torch.version.cuda} ({why}). Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
                f"then update the driver or install a torch built for its CUDA version ({_BUILDS})"
            )
        if (torch.device(device).index or 0) >= (found := torch.cuda.device_count()):
            return f"torch finds {found}, numbered from 0. Name one of those"
        try:
            # torch calls a card available even if it has no code for it.
            torch.ones(1, device=device).add(1).item()
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                return f"torch can't run on it ({_first_sentence(error)}). See in nvidia-smi what else is using it"
            major, minor = torch.cuda.get_device_capability(device)
            return (
                f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} "
                f"(sm_{major}{minor}). Install a build that has, such as one for an older CUDA ({_BUILDS})"
            )
    return None


def _first_sentence(message: object) -> str:
    return str(message).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
