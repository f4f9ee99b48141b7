"""Threads with a short queue. Each kind of work has its own, so that a flood of one kind delays no other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException


def busy() -> HTTPException:
    return HTTPException(503, "The server has too much to do. Try again.", {"Retry-After": "1"})


class Lane:
    """For the event loop's thread alone."""

    def __init__(self, name: str, threads: int, most_jobs: int) -> None:
        self._pool, self._room = ThreadPoolExecutor(threads, name), most_jobs

    async def run[T](self, job: Callable[..., T], *arguments: Any) -> T:
        if not self._room:
            raise busy()
        self._room -= 1
        try:
            return await asyncio.wrap_future(self._pool.submit(job, *arguments))
        finally:
            self._room += 1
