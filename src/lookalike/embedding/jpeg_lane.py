"""The GPU lane: nvJPEG, then one resize launch for the batch."""

import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from lookalike.embedding.exchange import Jpeg, Shared
from lookalike.embedding.jobs import Decoded, DecodedQueue, Job
from lookalike.embedding.streams import mark, on_this_stream, own_stream
from lookalike.errors import one_line
from lookalike.images.trials import make_trials, trial_fault
from lookalike.io.threads import DaemonThreads
from lookalike.progress import log
from lookalike.records.model import Preprocessing

THREADS = 3
_FAILURES_IN_A_ROW = 10
_CARRYING_ON = "Carrying on with CPU decoding, which --no-nvjpeg asks for from the start."


class JpegLane:
    """Decodes loaders' JPEG trays. Whatever it can't do goes back, through `give_back`, to be decoded on a CPU."""

    def __init__(
        self,
        device: torch.device,
        preprocessing: Preprocessing,
        decoded: DecodedQueue,
        give_back: Callable[[Job, list[int]], None],
        timeout_s: float,
    ) -> None:
        self._device, self._preprocessing, self._decoded, self._give_back = device, preprocessing, decoded, give_back
        self._trays: SimpleQueue[tuple[Job, Shared, list[Jpeg]] | None] = SimpleQueue()
        self._failures, self._shut, self._timeout_s = 0, False, timeout_s
        # Idle ones are kept, because a decoder may hold state for each thread.
        self._callers = DaemonThreads(THREADS, idle_s=60)
        self.checked = threading.Event()

    def check(self, trays: Sequence[Shared]) -> None:
        """Open the trays if the trial images come out as Pillow makes them. Until then, loaders decode everything."""
        try:
            trials = make_trials(self._preprocessing)
            files = [torch.frombuffer(bytearray(trial.data), dtype=torch.uint8) for trial in trials]
            with own_stream(self._device):
                found = self._decode_in_time(files, [trial.shape for trial in trials]).cpu()
            if fault := trial_fault(trials, list(found.numpy())):
                raise RuntimeError(fault)
        except Exception as error:  # No torchcodec, nvJPEG, Triton or C compiler: each raises its own kind.
            self._shut = True
            log.warning("JPEG decoding on the GPU can't start (%s). %s", one_line(error), _CARRYING_ON)
        for tray in trays:
            tray.jpegs_open[0] = not self._shut
        self.checked.set()

    def submit(self, job: Job, tray: Shared, jpegs: list[Jpeg]) -> None:
        tray.jpegs_open[0] = False
        self._trays.put((job, tray, jpegs))

    def work(self) -> None:
        with own_stream(self._device):
            for job, tray, jpegs in iter(self._trays.get, None):
                pixels = None if job.error or self._shut else self._try(job, tray, jpegs)
                tray.jpegs_open[0] = not self._shut
                rows = [jpeg.row for jpeg in jpegs]
                if pixels is None:
                    self._give_back(job, rows)
                else:
                    job.by_gpu_lane[rows] = True
                    self._decoded.put(Decoded(job, np.array(rows), pixels))

    def close(self) -> None:
        for _ in range(THREADS):
            self._trays.put(None)

    def _try(self, job: Job, tray: Shared, jpegs: list[Jpeg]) -> Tensor | None:
        started = time.perf_counter()
        # One split, not a slice for each file: every torch call gives up the GIL and has to win it back.
        files = torch.from_numpy(tray.jpegs[: jpegs[-1].end]).split([jpeg.end - jpeg.start for jpeg in jpegs])
        try:
            pixels = self._decode_in_time(list(files), [jpeg.shape for jpeg in jpegs])
        except Exception as error:  # One bad file fails its whole batch, and so does a lack of memory.
            self._failures += 1
            log.debug("A batch of %d JPEGs goes to the CPU: %s", len(jpegs), one_line(error))
            if not self._shut and (isinstance(error, TimeoutError) or self._failures >= _FAILURES_IN_A_ROW):
                self._shut = True
                log.warning("JPEG decoding on the GPU was given up (%s). %s", one_line(error), _CARRYING_ON)
            return None
        self._failures = 0
        job.spend(nvjpeg=(time.perf_counter() - started) / THREADS)
        return pixels

    def _decode_in_time(self, files: list[Tensor], shapes: list[tuple[int, int]]) -> Tensor:
        """On another thread, which is abandoned if it hangs: nothing can interrupt a call that is stuck in C."""
        call = self._callers.submit(on_this_stream(self._device, lambda: self._decode(files, shapes)))
        try:
            return call.result(self._timeout_s)
        except TimeoutError:
            raise TimeoutError(f"no answer in {self._timeout_s:g} s") from None

    def _decode(self, files: list[Tensor], shapes: list[tuple[int, int]]) -> Tensor:
        from torchcodec.decoders import decode_jpeg

        from lookalike.embedding.resize_kernel import resize_batch

        images = list(decode_jpeg(files, device=self._device))
        if [image.shape for image in images] != [(3, *shape) for shape in shapes]:
            raise RuntimeError("an image's shape differs from its header's")
        pixels = resize_batch(images, self._preprocessing)
        mark(self._device)()
        return pixels
