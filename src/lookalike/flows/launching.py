"""Running a flow from the command line, where start-up time counts."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from filelock import FileLock
from prefect.settings import get_current_settings

from lookalike.flows.embedding import HEAD_START
from lookalike.settings import Settings
from lookalike.steps import janitor
from lookalike.steps.job import Job
from lookalike.steps.planning import Request, plan_run
from lookalike.steps.shards import warm_up


@contextmanager
def launched(settings: Settings, request: Request | None = None) -> Iterator[None]:
    """Have Prefect's embedded server ready, unless another is configured.

    It takes seconds to start, so given the `request` that the flow will make, planning and loading the model happen
    meanwhile.
    """
    if get_current_settings().api.url:
        yield
        return
    with _embedded_server() as started:
        if request:
            plan = plan_run(Job(settings), request)
            HEAD_START.set([plan])
            if plan.pending and plan.pending.count and not settings.ray:
                warm_up(plan.job, plan.pending)
        started.result()
        yield


@contextmanager
def _embedded_server() -> Iterator[Future[None]]:
    from prefect.server.api.server import SubprocessASGIServer

    server, home = SubprocessASGIServer(), get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)

    def start() -> None:
        # Two servers that create or migrate one database at once both fail.
        with FileLock(home / "lookalike-start.lock"):
            server.start()

    started = ThreadPoolExecutor(1).submit(start)
    while server.server_process is None and not started.done():
        time.sleep(0.01)
    if server.server_process:
        janitor.watch(server.server_process.pid)
    yield started
