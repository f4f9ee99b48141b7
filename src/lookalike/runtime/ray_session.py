"""Starting a private Ray, or joining a cluster, with nothing said on stdout and nothing reported to anyone."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.exceptions import RayError

from lookalike.errors import LookalikeError, UsageError
from lookalike.io import janitor

LOCAL = "local"
_CONNECT_TIMEOUT_S = 10
_JOIN_TRIES = 4
_PRIVATE_TOKEN = secrets.token_hex(32)  # One for the process, since Ray remembers the first that it reads.


@contextmanager
def ray_session(address: str) -> Iterator[None]:
    """Be connected to `address`. A program that has called `ray.init` itself keeps its connection."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        # Whatever `log_to_driver` says, Ray prints the cluster's warnings on stdout, where results go.
        stack.enter_context(redirect_stdout(sys.stderr))
        # Ray takes SIGTERM over, and Prefect needs it to cancel a run. Only the main thread may set a handler.
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if address == LOCAL:
            _start_private(stack)
        else:
            _join(stack, address)
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, on_sigterm)
        yield


def _start_private(stack: ExitStack) -> None:
    # Ray keeps sockets here, whose paths are limited to about 100 bytes, so $TMPDIR may be too deep.
    folder = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="lookalike-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    )
    janitor.watch(folder)
    stack.callback(ray.shutdown, wait_for_processes=True)
    with _kept_off_the_network():
        _init(
            LOCAL,
            include_dashboard=False,
            resources={"TPU": 0},  # Finding a TPU also leads to a metadata address.
            object_store_memory=2**27,  # Only references pass through it.
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            _system_config={
                # Each actor starts a process of its own, so one for every core would be wasted.
                "enable_worker_prestart": False,
                "prestart_worker_first_driver": False,
                # At Ray's own 15, loaders could hardly be nicer than the threads that feed the GPU.
                "worker_niceness": 0,
            },
        )
    for pid in _agents():
        janitor.watch(pid)
        stack.callback(janitor.forget, pid)


@contextmanager
def _kept_off_the_network() -> Iterator[None]:
    """Ray has no options for this. If a release lacks one of these names, nothing is started."""
    from ray._private import ray_constants
    from ray._private.node import Node

    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if not _has_token():  # Ray would write one into the home folder, which may be read-only.
        variables["RAY_AUTH_TOKEN"] = _PRIVATE_TOKEN
    before = {name: os.environ[name] for name in variables if name in os.environ}
    enable_cluster, start_api_server = ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server
    try:
        os.environ.update(variables)
        # Otherwise Ray swaps 127.0.0.1 for the machine's address on the network.
        ray_constants.ENABLE_RAY_CLUSTER = False
        # This server starts even with the dashboard and usage statistics off, and asks cloud metadata addresses.
        # In the tested releases, 2.58 and 2.61, that ends the look-ups. A later one may add others.
        Node.start_api_server = lambda *_, **__: None
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server = enable_cluster, start_api_server
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _has_token() -> bool:
    named = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    return bool(named) or (Path.home() / ".ray" / "auth_token").exists()


def _agents() -> Iterator[int]:
    """The rest of Ray dies with this process, but these would linger for a minute."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            program = " ".join(process.cmdline()[:3])
            if psutil.Process(process.ppid()).name() == "raylet" and "agent" in program.lower():
                yield process.pid


def _join(stack: ExitStack, address: str) -> None:
    try:
        if address != "auto":  # Ray itself would try a wrong address for minutes.
            socket.create_connection(_host_and_port(address), _CONNECT_TIMEOUT_S).close()
        stack.callback(ray.shutdown)
        for tries_left in reversed(range(_JOIN_TRIES)):
            try:
                return _init(address)
            except ConnectionAbortedError:  # Ray Client starts a server for each driver, and now and then fails to.
                if not tries_left:
                    raise
                ray.util.disconnect()
    except (OSError, RuntimeError, RayError) as error:
        raise LookalikeError(
            f"Expected a Ray cluster at {address}, but could not join one ({error}). "
            "`ray status` checks the address and the token."
        ) from error


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.scheme in ("", "ray") and url.hostname and url.port:
            return url.hostname, url.port
    raise UsageError(f"Expected --ray to be local, auto, HOST:PORT or ray://HOST:PORT, found {address}.")


def _init(address: str, **options: Any) -> None:
    ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
