"""Addresses in, vectors out.

    loader processes --- pixel tray ------------------------+--> queue --> model
     (read, hash,    \\-- JPEG tray --> nvJPEG --> resize --/
      route, decode)                    (CUDA only)

Loaders and model outlive each call, so one shard loads while the one before it computes. A loader takes on its next
order before it has finished the last, so neither a first byte nor a slow read leaves it idle.
"""

import atexit
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

import numpy as np
import torch

from lookalike.embedding import jpeg_lane
from lookalike.embedding.exchange import Order, Report, Setup
from lookalike.embedding.int8_trial import trial_for
from lookalike.embedding.jobs import Decoded, Job
from lookalike.embedding.loader_process import LoaderDiedError, LoaderProcess
from lookalike.embedding.model_stage import ModelStage, batch_size
from lookalike.embedding.options import Embedded, EmbedOptions, Outcome
from lookalike.embedding.spot_checks import SpotChecks
from lookalike.embedding.streams import own_stream, pinned, upload
from lookalike.errors import LookalikeError
from lookalike.io.packed import runs
from lookalike.io.threads import usable_cores
from lookalike.model.forward import device_name, pick_device
from lookalike.model.identity import folder_info
from lookalike.model.proof import proven_forward

JPEG_TRAY_BYTES = {"cuda": 32 * 2**20, "cpu": 0}
_ORDER_ROWS = {"cuda": 512, "cpu": 128}
_CLOSE_WITHIN_S = 10
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)

Held = dict[int, tuple[Job, Order]]
"""What one loader has yet to report on, by the orders' numbers."""


class Embedder:
    """Thread-safe. Calls share the loaders and the model, and are served in the order that they came."""

    def __init__(self, folder: Path, options: EmbedOptions) -> None:
        self.info = folder_info(Path(folder))
        self.device = pick_device(options.device)
        self.spot_checks = SpotChecks(Path(folder), options)
        self._closed = False
        self._options = options
        self._orders: SimpleQueue[tuple[Job, Order] | None] = SimpleQueue()
        self._jobs: set[Job] = set()
        self._lock = threading.Lock()
        self._broken: BaseException | None = None

        on_gpu = self.device.type == "cuda"
        cores = usable_cores()
        if not on_gpu:
            cores = min(cores, torch.get_num_threads())  # OMP_NUM_THREADS is how schedulers hand out a share.
        setup = Setup(
            options,
            self.info.preprocessing,
            pixel_rows=64 if on_gpu else 8,
            jpeg_bytes=JPEG_TRAY_BYTES[self.device.type] if options.nvjpeg else 0,
            niceness=10 if on_gpu else 0,  # The threads that feed the GPU must never wait for a core.
        )
        count = options.loaders or (min(max(cores - 2, 2), 32) if on_gpu else min(cores, 16))
        self._loaders = [LoaderProcess(setup) for _ in range(count)]
        try:
            batch = batch_size(self.device, cores)
            forward, self.precision = proven_forward(Path(folder), self.info, self.device, options.precision, batch)
        except BaseException:
            for loader in self._loaders:
                loader.close()
            raise
        tries_int8 = options.precision == "auto" and options.tries_int8
        self._trial = trial_for(forward, Path(folder), self.info, self.device) if tries_int8 else None
        self._model = ModelStage(self._trial or forward, self.device, cores)
        self._lane = jpeg_lane.JpegLane(
            self.device, self.info.preprocessing, self._model.queue, self._decode_on_cpu, options.decode_timeout_s
        )

        work: list[Callable[[], None]] = [self._model.work] * self._model.workers
        work += [partial(self._attend, loader) for loader in self._loaders]
        if setup.jpeg_bytes:
            work += [self._lane.work] * jpeg_lane.THREADS
            work.append(partial(self._lane.check, [loader.shared for loader in self._loaders]))
        self._threads = [threading.Thread(target=self._guard, args=(run,), name="embed", daemon=True) for run in work]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)

    def embed(
        self, addresses: Sequence[str], known: Path | None = None, on_progress: Callable[[int], None] | None = None
    ) -> Embedded:
        """Embed every address whose content isn't in `known`, a .npy file of sorted S16 hashes.

        `on_progress` is called on this thread, with the number of rows settled since its last call.
        """
        job = Job(addresses, known, self.info.backbone_dim, device_name(self.device), self.precision)
        step = max(1, min(_ORDER_ROWS[self.device.type], -(-len(addresses) // len(self._loaders))))
        int8_before = self._trial and self._trial.int8_images
        try:
            with self._lock:
                if self._broken:
                    raise self._broken
                self._jobs.add(job)
                for rows in runs(addresses, step):
                    self._orders.put((job, job.order(rows)))
            job.wait(on_progress)
            if self._trial and self._trial.int8_images != int8_before:
                job.result = replace(job.result, precision="int8")
            self._spot_check(job)
            return job.result
        except BaseException as error:
            job.fail(error)  # The other threads drop what is left of it.
            raise
        finally:
            with self._lock:
                self._jobs.discard(job)

    @property
    def usable(self) -> bool:
        return self._broken is None

    def close(self) -> None:
        """End the loaders and threads. Calls in progress raise at once."""
        self._break(LookalikeError("Embedding was stopped before it finished. Run it again to resume."))
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for loader in self._loaders:
            loader.kill()
            self._orders.put(None)
        self._lane.close()
        self._model.queue.close()
        # A thread that is stuck in a call to the GPU can't be interrupted, so it is left behind.
        deadline = time.monotonic() + _CLOSE_WITHIN_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        for loader in self._loaders:
            loader.close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spot_check(self, job: Job) -> None:
        try:
            self.spot_checks.check(job)
        except LookalikeError as error:
            self._break(error)  # The other calls' vectors come from the same lanes and model.
        if job.error:
            raise job.error

    def _guard(self, run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:  # A lost thread must fail its callers, not leave them waiting.
            self._break(error)

    def _break(self, error: BaseException) -> None:
        with self._lock:
            self._broken = self._broken or error
            for job in self._jobs:
                job.fail(error)

    def _decode_on_cpu(self, job: Job, rows: list[int]) -> None:
        self._orders.put((job, job.order(rows, cpu_only=True)))

    def _attend(self, loader: LoaderProcess) -> None:
        """Give one loader its orders and carry away what it makes."""
        tray = torch.from_numpy(loader.shared.pixels)
        with own_stream(self.device), pinned(tray, self.device):
            for job, order in iter(self._orders.get, None):
                if job.error:
                    continue
                held = {order.number: (job, order)}
                try:
                    loader.begin(order)
                    self._serve(loader, tray, held)
                except LoaderDiedError as death:
                    self._blame(held, death)
                for job, order in held.values():
                    if order.addresses:
                        self._orders.put((job, order))

    def _serve(self, loader: LoaderProcess, tray: torch.Tensor, held: Held) -> None:
        """Until nothing is `held`, or one of its jobs has failed."""
        while held:
            message = loader.listen()
            if isinstance(message, Report) and message.error:
                held[message.order][0].fail(message.error)
            if any(job.error for job, _ in held.values()):
                loader.stop()
                return
            if not isinstance(message, Report):
                loader.reply(self._take_on(held))
                continue
            job, order = held[message.order]
            self._collect(job, loader, tray, message)
            for row in message.rows:
                del order.addresses[row]
            if not order.addresses:
                del held[order.number]

    def _take_on(self, held: Held) -> Order | None:
        """Add the next order to `held`, if one is waiting."""
        try:
            while taken := self._orders.get_nowait():
                job, order = taken
                if not job.error:
                    held[order.number] = taken
                    return order
        except Empty:
            return None
        self._orders.put(None)  # It ends a thread.
        return None

    def _collect(self, job: Job, loader: LoaderProcess, tray: torch.Tensor, report: Report) -> None:
        job.spend(reading=report.reading_s / len(self._loaders), decoding=report.decoding_s / len(self._loaders))
        job.record(report)
        if report.jpegs:
            self._lane.submit(job, loader.shared, report.jpegs)
        if not report.decoded:
            loader.reply()
            return
        pixels = upload(tray[: len(report.decoded)], self.device)
        loader.reply()
        self._model.queue.put(Decoded(job, np.array(report.decoded), pixels))

    def _blame(self, held: Held, death: LoaderDiedError) -> None:
        """Reject the image that a loader hung on, or died on twice. The rest of its orders are asked for again."""
        if death.row is None:
            for job in {job for job, _ in held.values()}:
                job.deaths[None] += 1
                if job.deaths[None] > 2 * len(self._loaders):
                    advice = "Check the memory and the installation."
                    job.fail(LookalikeError(f"Image loaders keep dying ({death}). {advice}"))
            return
        job, order = held[death.order]
        job.deaths[death.row] += 1
        if death.signal == signal.SIGALRM:
            verdict = Outcome.UNREACHABLE, f"decoder timed out: over {self._options.decode_timeout_s:g} s"
        elif job.deaths[death.row] == 1:
            return
        elif death.signal in _CRASHES:
            verdict = Outcome.UNDECODABLE, f"decoder crashed: {death}"
        else:  # Killed from outside, as for want of memory: that may not happen tomorrow.
            verdict = Outcome.UNREACHABLE, f"decoder was stopped: {death}"
        job.record(Report(hashes={death.row: death.digest}, settled={death.row: verdict}))
        del order.addresses[death.row]
