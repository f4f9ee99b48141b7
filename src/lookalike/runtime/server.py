"""A Prefect server on loopback, behind a password, that lives exactly as long as the process that started it."""

import gc
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.request import getproxies_environment

from filelock import FileLock
from prefect.client.orchestration import get_client
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_SERVER_API_AUTH_STRING,
    get_current_settings,
    temporary_settings,
)

from lookalike.errors import LookalikeError
from lookalike.runtime.login import HOST, chosen_login, kept_login, sign_in

_START_TIMEOUT_S = 300
_STOP_TIMEOUT_S = 15
# Whoever saves a block registers its type. Without the second, the types would be noted as registered all the same.
_NO_BLOCK_TYPES = {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}
_embedded: list[subprocess.Popen[bytes]] = []
"""Held so that its pipe stays open until this process ends: Prefect's exit handlers still send it their logs."""


def launch(meanwhile: Callable[[], None] = lambda: None) -> None:
    """Sign in to the configured server, or start one for this process that has no scheduler or web interface.

    `meanwhile` is called while that one starts, which takes seconds.
    """
    sign_in()
    settings = get_current_settings()
    if not settings.api.url:
        listener = _listen(0)
        # In place, since Prefect's own threads and exit handlers use these settings too.
        settings.api.url = f"{_origin(listener)}/api"
        _embedded.append(_start(listener, "embedded", meanwhile))


def is_embedded() -> bool:
    """Whether Prefect's server is one that ends with this process."""
    return bool(_embedded)


@contextmanager
def local_server(port: int) -> Iterator[Callable[[], None]]:
    """Start a server with its scheduler and web interface, and point Prefect at it. Gives a call that revives it."""
    listener = _listen(port)
    port = listener.getsockname()[1]
    url = f"{_origin(listener)}/api"
    login = chosen_login() or kept_login(port)
    chosen: Any = {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: login, PREFECT_SERVER_API_AUTH_STRING: login}
    with temporary_settings(chosen), ExitStack() as started:
        server = started.enter_context(_start(listener, "full"))

        def revive() -> None:
            nonlocal server
            if server.poll() is not None:
                server = started.enter_context(_start(_listen(port), "full"))

        yield revive


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise LookalikeError(
            f"Can't start a Prefect server on port {port}: {os.strerror(error.errno or 0)}. "
            "Set PREFECT_API_URL to use a server that is already running, or choose another --server-port."
        ) from None


def _origin(listener: socket.socket) -> str:
    return f"http://{HOST}:{listener.getsockname()[1]}"


def _start(listener: socket.socket, kind: str, meanwhile: Callable[[], None] = lambda: None) -> subprocess.Popen[bytes]:
    """The server, once it answers. The current settings must name it."""
    home = get_current_settings().home
    _bypass_proxies(listener)
    # Two servers that create or migrate one database at once both fail.
    with FileLock(home / "lookalike-start.lock"):
        with listener:
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), kind],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                env=_environment(_origin(listener)) | (_NO_BLOCK_TYPES if kind == "embedded" else {}),
                pass_fds=[listener.fileno()],
                # Ctrl-C must not reach the server before the runs have reported their end to it.
                start_new_session=True,
            )
        meanwhile()
        # The socket already listens, so this one request waits until the server answers or dies.
        with get_client({"timeout": _START_TIMEOUT_S}, sync_client=True) as client:
            if not client.api_healthcheck():
                return server
    with server:
        raise LookalikeError(
            f"The local Prefect server did not start. Its database in {home} is only a record and may be removed; "
            "or set PREFECT_API_URL."
        )


def _bypass_proxies(listener: socket.socket) -> None:
    """A proxy can't reach the server, and must not see its password. Prefect's clients go by these variables alone."""
    proxies = getproxies_environment()
    if proxies and proxies.get("no") != "*":
        addresses = filter(None, [proxies.get("no"), f"{HOST}:{listener.getsockname()[1]}"])
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(addresses)


def _environment(origin: str) -> dict[str, str]:
    settings = get_current_settings()
    defaults = {
        # Leases kept in memory are lost in a restart, and the slots that they held would then never be freed.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        # Otherwise any web page open on this machine could call the API.
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(settings.home / "ui"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }
    chosen = settings.to_environment_variables(exclude_unset=True)
    return {**defaults, **os.environ, **chosen}


def _serve(descriptor: int, embedded: bool) -> None:
    gc.disable()  # Starting makes a million objects that last, and next to no garbage.
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=embedded, final=True)
    gc.freeze()
    gc.enable()
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))

    def stop_with_parent() -> None:
        # The pipe closes when the parent is done with the server, and also when it is killed.
        os.read(sys.stdin.fileno(), 1)
        if not embedded:  # Whoever reads a command's stderr would have to wait for this.
            server.should_exit = True
            threading.Event().wait(_STOP_TIMEOUT_S)
        os._exit(1)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "embedded")
