"""The int8 forward pass: its layer against plain floats, each family against the reference, and when it gives way."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lookalike.embedding.options import EmbedOptions
from lookalike.embedding.pipeline import Embedder
from lookalike.images.trials import textured
from lookalike.model import proof
from lookalike.model.encoder import Encoder
from lookalike.model.forward import load_forward
from lookalike.model.identity import folder_info
from lookalike.model.int8 import _rounded_matmul, int8_linear
from lookalike.model.layers import Layers
from lookalike.model.reference import Reference
from tests.support.faults import checking_every_image
from tests.support.models import make_tiny_model
from tests.support.pictures import cosines, encoded, write_files

CPU = torch.device("cpu")
FILES = [encoded(textured((90 + 9 * seed, 70), seed, 9), "PNG") for seed in range(5)]
KINDS = {family: {"family": family} for family in ("dinov2", "dinov2_with_registers", "dinov3", "vit")} | {
    "dinov2-gated": {"use_swiglu_ffn": True},
    "clip": {"family": "clip-tower"},
    "siglip": {"family": "siglip-tower"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda kind: make_tiny_model(tmp_path_factory.mktemp(kind), **KINDS.get(kind, {"family": kind})))


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def proven(folder, precision):
    return proof.proven_forward(folder, folder_info(folder), CPU, precision, 2)


def pixels_of(folder):
    encoder = Encoder(folder, "cpu")
    return torch.stack([encoder.pixels(data).permute(1, 2, 0) for data in FILES])


@pytest.mark.parametrize("width", [64, 88, 512])
def test_a_layer_outlasts_a_huge_channel_a_huge_mean_and_a_huge_token(width):
    weight, bias, x = drawn(512, width), drawn(512, seed=1), drawn(2, 40, width, seed=2)
    weight[:, 3] /= 30
    weight[:, 4] = weight[7] = 0
    x[..., 3] *= 30
    x[1, 9] *= 10
    x += 100 * drawn(2, 1, width, seed=3)
    expected = F.linear(x.double(), weight.double(), bias.double())
    errors = (int8_linear(Layers(CPU, torch.float32), 2, weight, bias)(x.clone()) - expected).norm(dim=2)
    shares = errors / (expected - expected.mean(1, keepdim=True)).norm(dim=2)
    assert shares[:, :2].max() < 1e-3 < shares[:, 2:].min()
    assert shares.max() < 0.04


def test_tokens_that_are_all_alike_need_no_rounding():
    weight, bias = drawn(8, 32), drawn(8, seed=1)
    found = int8_linear(Layers(CPU, torch.float32), 0, weight, bias)(torch.ones(1, 4, 32))
    assert torch.allclose(found, weight.sum(1) + bias, atol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_saturate(sign):
    found = _rounded_matmul(torch.full((16, 64), float(sign)))(torch.full((8, 64), 254, dtype=torch.uint8))
    assert found.numpy() == pytest.approx(sign * 127 * 64, rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_each_family_is_within_the_tolerance_in_any_batch(model, kind, monkeypatch):
    folder = model(kind)
    pixels, expected = pixels_of(folder), Reference(folder).images(FILES)
    forward = load_forward(folder, folder_info(folder), CPU, torch.float32, int8=1)
    found = forward(pixels).numpy()
    assert cosines(found, expected).min() > 0.999
    assert cosines(found - found.mean(axis=0), expected - expected.mean(axis=0)).min() > 0.99
    assert np.abs(found - expected).max() > 1e-5  # Something was rounded.
    others = torch.cat([pixels[:1], 255 - pixels[1:]])
    assert np.array_equal(forward(others)[0], found[0])

    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    beside_bf16 = load_forward(folder, folder_info(folder), CPU, torch.bfloat16, int8=1)
    assert cosines(beside_bf16(pixels), expected).min() > 0.999


def test_a_worker_records_int8_and_passes_its_spot_checks(package, tmp_path, caplog):
    with checking_every_image(), Embedder(package, EmbedOptions("cpu", 1, precision="int8")) as embedder:
        result = embedder.embed(write_files(tmp_path, FILES))
    assert (result.precision, embedder.spot_checks.checked["CPU"], caplog.text) == ("int8", len(FILES), "")
    assert cosines(result.vectors, Reference(package).images(FILES)).min() > 0.999


@pytest.mark.parametrize("cosine", [0.999, 0.5, None])
def test_int8_that_is_too_rough_or_broken_gives_way_with_a_warning(package, cosine, monkeypatch, caplog):
    def load(*arguments, int8=0):
        def rough(pixels):
            true = forward(pixels)
            return cosine * true + (1 - cosine**2) ** 0.5 * F.normalize(1 - true * true.sum(dim=1, keepdim=True))

        forward = load_forward(*arguments)
        return rough if int8 else forward

    if cosine:
        monkeypatch.setattr(proof, "load_forward", load)
    else:
        monkeypatch.setattr(torch.ops.onednn, "qlinear_prepack", None)
    found, usual = proven(package, "int8"), proven(package, "auto")
    assert found.precision == usual.precision != "int8"
    assert torch.equal(found.forward(pixels_of(package)), usual.forward(pixels_of(package)))
    assert "failed its proof in int8 on cpu" in caplog.text
    assert f"fused operators in {usual.precision}" in caplog.text


def test_a_model_that_has_no_int8_says_so(model, caplog):
    assert proven(model("resnet"), "int8").precision != "int8"
    assert "int8 is for DINOv2" in caplog.text


def test_a_gpu_keeps_its_usual_precision(package, caplog):
    first = proof._ways(package, folder_info(package), torch.device("cuda"), "int8")[0]
    assert (first.precision, caplog.text) == ("fp16", "")


def test_the_real_model_holds_the_tolerance_on_real_photos(real_model, data_dir, caplog):
    photos = [path.read_bytes() for path in sorted(data_dir.glob("grocery/studio/*"))[::10]]
    found = cosines(Encoder(real_model, "cpu", "int8").images(photos), Reference(real_model).images(photos))
    assert not caplog.text
    assert found.mean() > 0.999
    assert found.min() > 0.99
