"""Processes of their own, without the seconds of importing Prefect and torch: each is a fork of one that has."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_TIMEOUT_S = 300


@pytest.fixture(scope="session")
def forked(prefect, tmp_path_factory):
    """`forked(code, *arguments, **variables)` is `python -c` in a new session. Prefect's variables are fixed."""
    folder = tmp_path_factory.mktemp("forked")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(code, *arguments, **variables):
        print(json.dumps([code, list(map(str, arguments)), variables]), file=parent.stdin, flush=True)
        status = int(parent.stdout.readline())
        return subprocess.CompletedProcess(arguments, status, *((folder / name).read_text() for name in "12"))

    with subprocess.Popen([sys.executable, "-m", __name__, folder], cwd=ROOT, **pipes) as parent:
        yield run


def _import_as_a_command_does():
    from lookalike.cli.running import prefect_flows
    from lookalike.settings import Settings

    prefect_flows(Settings(store="unused"))
    gc.disable()
    import_module("lookalike.embedding.pipeline")
    import_module("transformers.models.bit.image_processing_bit")
    import_module("transformers.models.dinov2.modeling_dinov2")
    gc.freeze()
    gc.enable()


def _serve(folder):
    """A fork leaves by the end of this module, so that it exits as any program does."""
    _import_as_a_command_does()
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        code, sys.argv[1:], variables = json.loads(line)
        os.setsid()
        signal.alarm(_TIMEOUT_S)
        for descriptor, path, mode in (0, Path(os.devnull), "r"), (1, folder / "1", "w"), (2, folder / "2", "w"):
            with path.open(mode) as file:
                os.dup2(file.fileno(), descriptor)
        os.environ.update(variables)
        tempfile.tempdir = None
        exec(code, {"__name__": "__main__"})
        return


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
