"""The GPU lane: nvJPEG, then one resize launch for the batch."""

import io
import logging
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from lookalike.embedding.exchange import Jpeg, Shared
from lookalike.embedding.fitting import model_input
from lookalike.embedding.images import DEFAULT_MAX_PIXELS
from lookalike.embedding.jobs import Decoded, DecodedQueue, Job
from lookalike.embedding.streams import mark, own_stream
from lookalike.records.model import Preprocessing

log = logging.getLogger("lookalike")

THREADS = 3
_FAILURES_IN_A_ROW = 10


class JpegLane:
    """Decodes loaders' JPEG trays. Whatever it can't do goes back, through `give_back`, to be decoded on a CPU."""

    def __init__(
        self,
        device: torch.device,
        preprocessing: Preprocessing,
        decoded: DecodedQueue,
        give_back: Callable[[Job, list[int]], None],
    ) -> None:
        self._device, self._preprocessing, self._decoded, self._give_back = device, preprocessing, decoded, give_back
        self._trays: SimpleQueue[tuple[Job, Shared, list[Jpeg]] | None] = SimpleQueue()
        self._failures = 0
        self.checked = threading.Event()

    def check(self, trays: Sequence[Shared]) -> None:
        """Open the trays if a trial image comes out as it does on the CPU. Until then, loaders decode everything."""
        try:
            data = _trial_jpeg()
            with own_stream(self._device):
                found = self._decode([torch.frombuffer(bytearray(data), dtype=torch.uint8)], [(400, 300)]).cpu()
            expected = np.asarray(model_input(data, self._preprocessing, DEFAULT_MAX_PIXELS), np.float32)
            if np.abs(found[0].numpy() - expected).mean() > 3:
                raise RuntimeError("a trial image came out wrong")
        except Exception as error:  # No torchcodec, nvJPEG, Triton or C compiler: each raises its own kind.
            log.warning("JPEG decoding on the GPU can't start (%s). Carrying on with CPU decoding.", _one_line(error))
        else:
            for tray in trays:
                tray.jpegs_open[0] = True
        self.checked.set()

    def submit(self, job: Job, tray: Shared, jpegs: list[Jpeg]) -> None:
        tray.jpegs_open[0] = False
        self._trays.put((job, tray, jpegs))

    def work(self) -> None:
        with own_stream(self._device):
            for job, tray, jpegs in iter(self._trays.get, None):
                pixels = None if job.error else self._try(job, tray, jpegs)
                tray.jpegs_open[0] = self._failures < _FAILURES_IN_A_ROW
                rows = [jpeg.row for jpeg in jpegs]
                if pixels is None:
                    self._give_back(job, rows)
                else:
                    self._decoded.put(Decoded(job, np.array(rows), pixels))

    def close(self) -> None:
        for _ in range(THREADS):
            self._trays.put(None)

    def _try(self, job: Job, tray: Shared, jpegs: list[Jpeg]) -> Tensor | None:
        started = time.perf_counter()
        # One split, not a slice for each file: every torch call gives up the GIL and has to win it back.
        files = torch.from_numpy(tray.jpegs[: jpegs[-1].end]).split([jpeg.end - jpeg.start for jpeg in jpegs])
        try:
            pixels = self._decode(list(files), [jpeg.shape for jpeg in jpegs])
        except Exception as error:  # One bad file fails its whole batch, and so does a lack of memory.
            self._failures += 1
            log.debug("A batch of %d JPEGs goes to the CPU: %s", len(jpegs), _one_line(error))
            if self._failures == _FAILURES_IN_A_ROW:
                log.warning("JPEG decoding on the GPU keeps failing (%s). Carrying on with the CPU.", _one_line(error))
            return None
        self._failures = 0
        job.spend(nvjpeg=(time.perf_counter() - started) / THREADS)
        return pixels

    def _decode(self, files: list[Tensor], shapes: list[tuple[int, int]]) -> Tensor:
        from torchcodec.decoders import decode_jpeg

        from lookalike.embedding.resize_kernel import resize_batch

        images = list(decode_jpeg(files, device=self._device))
        if [image.shape for image in images] != [(3, *shape) for shape in shapes]:
            raise RuntimeError("an image's shape differs from its header's")
        pixels = resize_batch(images, self._preprocessing)
        mark(self._device)()
        return pixels


def _trial_jpeg() -> bytes:
    """Different in each channel and direction, and stored on its side."""
    ramp = Image.linear_gradient("L")
    picture = Image.merge("RGB", (ramp, ramp.rotate(90), Image.radial_gradient("L"))).resize((400, 300))
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    picture.save(file, "JPEG", quality=95, exif=exif)
    return file.getvalue()


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
