"""What a user could assemble from libraries to turn image files into vectors. Nothing here comes from Lookalike."""

import copy
import itertools
import queue
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from transformers import AutoImageProcessor, AutoModel

GPU_BATCH = 256
Peer = Callable[[], tuple[Iterable, Callable[..., Tensor]]]
"""Starts an endless stream of batches, and gives the function that embeds one."""


class Endless(Dataset):
    def __init__(self, load: Callable[[int], object]) -> None:
        self.load = load

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, i: int) -> object:
        return self.load(i)


def forked(dataset: Dataset, batch: int | None, workers: int, pin: bool = False) -> DataLoader:
    """Workers that aren't forks would need `dataset` pickled, and its model with it."""
    return DataLoader(dataset, batch, num_workers=workers, pin_memory=pin, multiprocessing_context="fork")


class Pooled(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixels).pooler_output.flatten(1)


class Peers:
    def __init__(
        self, folder: Path, files: list[Path], device: torch.device, cores: int, batch: int = GPU_BATCH
    ) -> None:
        self.files, self.device, self.cores, self.batch = files, device, cores, batch
        self.processor = AutoImageProcessor.from_pretrained(folder)
        model = AutoModel.from_pretrained(folder, dtype=torch.float32).to(device).eval()
        self.model = getattr(model, "vision_model", model)

    def on_cpu(self, bf16: bool) -> dict[str, Peer]:
        peers: dict[str, Peer] = {"peer-loop-fp32": lambda: (self._loop(32), self._fp32)}
        if bf16:
            half = copy.deepcopy(self.model).bfloat16()
            peers["peer-loop-bf16"] = lambda: (self._loop(32), lambda x: half(x.bfloat16()).pooler_output)
        if find_spec("openvino"):
            peers["peer-openvino"] = self._through_openvino
        return peers

    def on_gpu(self) -> dict[str, Peer]:
        half = copy.deepcopy(self.model).half()
        mean, std = (
            255 * torch.tensor(values, device=self.device)[:, None, None]
            for values in (self.processor.image_mean, self.processor.image_std)
        )
        compiled = torch.compile(lambda pixels: half(((pixels.float() - mean) / std).half()).pooler_output)

        def upload(batch: Tensor) -> Tensor:
            return batch.to(self.device, non_blocking=True)

        def packed(workers: int, offset: int = 0) -> DataLoader:
            return forked(Endless(lambda j: self._packed(j + offset)), None, workers)

        crops = Endless(lambda i: self._resize(self._decode_on_cpu(i)))
        return {
            "peer-loop-fp32": lambda: (self._loop(64), self._fp32),
            "peer-dataloader-fp16": lambda: (
                forked(Endless(self._processed), 64, self.cores, pin=True),
                lambda x: half(upload(x).half()).pooler_output,
            ),
            "peer-cpu-decode-compiled": lambda: (
                forked(crops, self.batch, max(self.cores - 1, 1), pin=True),
                lambda x: compiled(upload(x)),
            ),
            "peer-nvjpeg-compiled": lambda: (packed(4), lambda x: compiled(self._decode_on_gpu(x))),
            "peer-nvjpeg-3-threads": lambda: (
                _in_threads([packed(1, 100 * thread) for thread in range(3)], self._decode_on_gpu, self.device),
                compiled,
            ),
        }

    @cached_property
    def _openvino_model(self) -> object:
        """Tuned for throughput, in the precision that OpenVINO picks: bf16 where the CPU has the units."""
        import openvino

        example = self._processed(0)[None]
        with warnings.catch_warnings(action="ignore"):  # Of exporting, which the cosine below checks.
            exported = torch.export.export(Pooled(self.model), (example,))
            converted = openvino.convert_model(exported, input=list(example.shape))
        compiled = openvino.Core().compile_model(converted, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
        cosine = torch.cosine_similarity(torch.from_numpy(compiled(example.numpy())[0]), self._fp32(example)).item()
        precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        print(f"OpenVINO {openvino.__version__} in {precision}: cosine {cosine:.5f} with transformers on one image")
        return compiled

    def _through_openvino(self) -> tuple[Iterable, Callable[..., Tensor]]:
        import openvino

        requests = openvino.AsyncInferQueue(self._openvino_model)

        def images() -> Iterator[Tensor]:
            try:
                yield from self._loop(1)
            finally:
                requests.wait_all()

        def embed(pixels: Tensor) -> Tensor:
            """Waits for a free request, so once all are busy, one image is finished for each that is started."""
            requests.start_async({0: pixels.numpy()})
            return pixels

        return images(), embed

    def _file(self, i: int) -> Path:
        return self.files[i % len(self.files)]

    def _fp32(self, pixels: Tensor) -> Tensor:
        return self.model(pixels.to(self.device)).pooler_output.flatten(1)

    def _processed(self, i: int) -> Tensor:
        image = ImageOps.exif_transpose(Image.open(self._file(i))).convert("RGB")
        return self.processor(image, return_tensors="pt").pixel_values[0]

    def _loop(self, batch: int) -> Iterator[Tensor]:
        return (torch.stack([self._processed(batch * j + i) for i in range(batch)]) for j in itertools.count())

    def _resize(self, image: Tensor) -> Tensor:
        size, (h, w) = self.processor.size, image.shape[1:]
        if short := size.get("shortest_edge"):
            side = self.processor.crop_size["height"]
            h, w = (short, short * w // h) if h <= w else (short * h // w, short)
        else:
            side = h = w = size["height"]
        top, left = (h - side) // 2, (w - side) // 2
        resized = F.interpolate(image[None], (h, w), mode="bicubic", antialias=True)[0]
        return resized[:, top : top + side, left : left + side]

    def _decode_on_cpu(self, i: int) -> Tensor:
        from torchcodec.decoders import decode_image

        return decode_image(self._file(i), mode="RGB")

    def _packed(self, j: int) -> tuple[Tensor, list[int], list[Tensor]]:
        """A batch's JPEGs end to end with their sizes, and its other files, which nvJPEG can't take, as crops."""
        rows = range(j * self.batch, (j + 1) * self.batch)
        is_jpeg = {i: self._file(i).suffix.lower() in (".jpg", ".jpeg") for i in rows}
        blobs = [self._file(i).read_bytes() for i in rows if is_jpeg[i]]
        others = [self._resize(self._decode_on_cpu(i)) for i in rows if not is_jpeg[i]]
        joined = torch.frombuffer(bytearray(b"".join(blobs)), dtype=torch.uint8)
        return joined, [len(blob) for blob in blobs], [torch.stack(others)] if others else []

    def _decode_on_gpu(self, batch: tuple[Tensor, list[int], list[Tensor]]) -> Tensor:
        from torchcodec.decoders import decode_jpeg

        joined, sizes, others = batch
        images = decode_jpeg(list(joined.split(sizes)), device=self.device)
        dtype = torch.float16 if self.device.type == "cuda" else torch.float32  # A rehearsal has no fp16 resize.
        pixels = torch.stack([self._resize(image.to(dtype)) for image in images]).clamp(0, 255).round().byte()
        return torch.cat([pixels, others[0].to(self.device)]) if others else pixels


def _in_threads(loaders: list[DataLoader], prepare: Callable[..., Tensor], device: torch.device) -> Iterator[Tensor]:
    """Merge loaders, each prepared on its own thread and CUDA stream."""
    ready: queue.Queue[Tensor | Exception] = queue.Queue(6)
    stop, on_gpu = threading.Event(), device.type == "cuda"

    def work(batches: Iterator) -> None:
        try:
            with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu else nullcontext():
                while not stop.is_set():
                    pixels = prepare(next(batches))
                    if on_gpu:
                        torch.cuda.current_stream(device).synchronize()
                    ready.put(pixels)
        except Exception as error:
            ready.put(error)

    threads = [threading.Thread(target=work, args=(iter(loader),)) for loader in loaders]
    for thread in threads:
        thread.start()
    try:
        while not isinstance(pixels := ready.get(), Exception):
            yield pixels
        raise pixels
    finally:
        stop.set()
        while any(thread.is_alive() for thread in threads):
            while not ready.empty():
                ready.get()
            time.sleep(0.01)
