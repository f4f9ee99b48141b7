"""The GPU lane. Without CUDA, a CPU decoder stands in for nvJPEG and the kernel runs in Triton's interpreter."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from lookalike.embedding import jpeg_lane, pipeline
from lookalike.embedding.encoder import Encoder
from lookalike.embedding.fitting import fit_image
from lookalike.embedding.options import EmbedOptions
from lookalike.embedding.pipeline import Embedder
from lookalike.records.model import Preprocessing
from tests.support.pictures import cosines, difference, encoded, picture, swapped_profile, turned, write_files

KERNEL = "lookalike.embedding.resize_kernel"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN = [turned(picture(seed), 1 + seed % 8) for seed in range(24)] + [encoded(picture(24).convert("L"))]
AWKWARD = [
    encoded(picture(30), keep_rgb=True),
    encoded(picture(31).convert("CMYK")),
    encoded(picture(32), progressive=True),
    encoded(picture(33), icc_profile=swapped_profile()),
    encoded(picture(34), "PNG"),
]
FILES = [*PLAIN[:10], *AWKWARD, *PLAIN[10:]]


@pytest.fixture
def lane(monkeypatch):
    """Turn the lane on for a CPU, with Pillow in the slow interpreter's place. `batches` has the size of each."""
    lane = SimpleNamespace(batches=[], fails=lambda: False)

    def resize_batch(images, preprocessing):
        lane.batches.append(len(images))
        if lane.fails():
            raise RuntimeError("nvJPEG error 3")
        squares = [fit_image(Image.fromarray(image.permute(1, 2, 0).numpy()), preprocessing) for image in images]
        return torch.from_numpy(np.stack(squares))

    monkeypatch.setitem(sys.modules, KERNEL, SimpleNamespace(resize_batch=resize_batch))
    monkeypatch.setitem(pipeline.JPEG_TRAY_BYTES, "cpu", 2**20)
    return lane


def embed_and_check(model, folder, files, device="cpu"):
    with Embedder(model, EmbedOptions(device, loaders=1)) as embedder:
        assert embedder._lane.checked.wait(120)
        result = embedder.embed(write_files(folder, [*files, PLAIN[0][:-900]]))
    assert result.reasons == {len(files): "truncated image"}
    agreement = cosines(result.vectors[:-1], Encoder(model, "cpu", "fp32").images(files))
    assert agreement.mean() >= 0.999
    assert agreement.min() >= 0.99


def check_kernel(options):
    from lookalike.embedding.resize_kernel import resize_batch

    preprocessing = Preprocessing(**{"side": 10, "resize": 12} | options)
    rng = np.random.default_rng(0)
    arrays = [rng.integers(60, 196, (h, w, 3), dtype=np.uint8) for h, w in [(15, 22), (19, 12), (5, 7)]]
    images = [torch.from_numpy(array).to(DEVICE).permute(2, 0, 1) for array in arrays]
    images[1] = images[1].contiguous()
    for array, found in zip(arrays, resize_batch(images, preprocessing).cpu(), strict=True):
        expected = fit_image(Image.fromarray(array), preprocessing)
        assert np.abs(found.numpy().astype(int) - expected).max() <= 1
        assert difference(found.numpy(), expected) < 0.3


def test_the_kernel_matches_pillow_on_a_batch_of_mixed_shapes_and_strides(pytestconfig):
    pytest.importorskip("triton")
    script = """
from tests.embedding.test_jpeg_lane import check_kernel
for options in [{}, {"fit": "pad"}, {"stretch": True, "resize": 10, "resample": "bilinear"}]:
    check_kernel(options)
"""
    # In a process of its own, because Triton picks its interpreter when it is first imported.
    environment = os.environ | {"TRITON_INTERPRET": str(int(DEVICE == "cpu"))}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath, check=True)


def test_the_kernel_compiles_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    script = f"""
import triton
from triton.backends.compiler import GPUTarget
from {KERNEL} import _resize_row
for support in (1, 2):
    constants = dict(SIDE=224, BLOCK=256, SUPPORT=support)
    signature = dict(table="*i64", out="*u8") | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(_resize_row, signature, constants)
    print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"][:4])
"""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).count("ELF") == 2


def test_plain_jpegs_take_the_lane_and_every_file_gets_its_vector(lane, tiny_model, tmp_path):
    embed_and_check(tiny_model, tmp_path, FILES)
    assert 10 <= sum(lane.batches[1:]) <= len(PLAIN)


def test_loaders_decode_what_does_not_fit_the_tray(lane, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(pipeline.JPEG_TRAY_BYTES, "cpu", 3 * len(PLAIN[0]))
    embed_and_check(tiny_model, tmp_path, [*FILES, encoded(picture(size=(900, 700)))])
    assert 2 <= max(lane.batches) <= 4


def test_a_batch_is_bounded_by_pixels(lane, tiny_model, tmp_path, monkeypatch):
    bounded = "from lookalike.embedding import loader; loader.JPEG_BATCH_PIXELS = 3 * 160 * 120; loader.main()"
    monkeypatch.setattr("lookalike.embedding.loader_process.COMMAND", (sys.executable, "-c", bounded))
    embed_and_check(tiny_model, tmp_path, FILES)
    assert max(lane.batches) == 3


def test_a_failed_batch_goes_to_the_cpu(lane, tiny_model, tmp_path, caplog):
    lane.fails = lambda: len(lane.batches) == 2
    embed_and_check(tiny_model, tmp_path, FILES)
    assert len(lane.batches) >= 2
    assert not caplog.text


def test_a_lane_that_keeps_failing_is_closed(lane, tiny_model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(jpeg_lane, "_FAILURES_IN_A_ROW", 1)
    lane.fails = lambda: len(lane.batches) > 1
    embed_and_check(tiny_model, tmp_path, FILES * 10)
    assert len(lane.batches) == 2
    assert "keeps failing" in caplog.text


def test_a_lane_that_cannot_start_is_reported_and_the_run_carries_on(lane, tiny_model, tmp_path, caplog):
    lane.fails = lambda: True
    embed_and_check(tiny_model, tmp_path, FILES)
    assert lane.batches == [1]
    assert "can't start (RuntimeError: nvJPEG error 3)" in caplog.text


@pytest.mark.skipif(DEVICE == "cpu", reason="needs CUDA")
def test_on_cuda_both_lanes_are_within_tolerance(tiny_model, tmp_path, caplog):
    embed_and_check(tiny_model, tmp_path, FILES * 40, "cuda")
    assert not caplog.text
