"""What only a real GPU can show."""

import numpy as np
import pytest
import torch

from lookalike.embedding import model_stage
from lookalike.embedding.options import EmbedOptions, Outcome
from lookalike.embedding.pipeline import Embedder
from lookalike.images.trials import textured
from lookalike.model.encoder import Encoder
from lookalike.model.packaging import package_model
from lookalike.model.reference import Reference, wrong
from lookalike.model.sources import resolve_model
from tests.support.models import OTHERS, make_tiny_model
from tests.support.pictures import cosines, encoded, write_files

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
OPTIONS = EmbedOptions("cuda", loaders=2)


@pytest.fixture(scope="module")
def files():
    return [encoded(textured((160 + seed, 200 - 3 * seed), seed, 9)) for seed in range(16)]


def embed(folder, addresses, options=OPTIONS):
    with Embedder(folder, options) as embedder:
        assert not options.nvjpeg or embedder._lane.checked.wait(120)
        return embedder.embed(addresses)


@pytest.mark.parametrize("family", ["dinov2", "dinov2_with_registers", "clip", "siglip", *OTHERS])
def test_every_family_gives_the_references_vectors(family, files, tmp_path, caplog):
    source, folder = make_tiny_model(tmp_path / "source", family=family), tmp_path / "model"
    package_model(resolve_model(str(source), None, tmp_path), folder)
    expected = Reference(folder).images(files)
    assert cosines(embed(folder, write_files(tmp_path, files)).vectors, expected).min() > 0.999
    assert cosines(Encoder(folder, "cuda").images(files), expected).min() > 0.999
    assert "failed its proof" not in caplog.text


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_texts_get_the_vectors_that_a_cpu_gives(family, tmp_path):
    folder = make_tiny_model(tmp_path, family=family)
    on_cpu, on_gpu = (Encoder(folder, device).texts(["red boots", "a mug"]) for device in ("cpu", "cuda"))
    assert cosines(on_gpu, on_cpu).min() > 0.9999


def test_the_compiled_model_gives_the_same_vectors(package, files, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(model_stage, "COMPILE_AFTER_IMAGES", 300)
    with Embedder(package, OPTIONS) as embedder:
        vectors = embedder.embed(write_files(tmp_path, files) * 400).vectors
        assert embedder._model._compiled
    assert cosines(vectors, np.tile(Reference(package).images(files), (400, 1))).min() > 0.999
    assert not caplog.text


def test_a_nearly_full_gpu_embeds_in_smaller_batches(real_model, files, tmp_path, caplog):
    addresses = write_files(tmp_path, files) * 100
    with Embedder(real_model, OPTIONS) as embedder:
        expected = embedder.embed(addresses).vectors
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + 400 * 2**20
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            found = embedder.embed(addresses).vectors
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in caplog.text
    assert cosines(found, expected).min() > 0.99


def test_a_public_test_file_has_one_fate_in_either_lane(real_model, data_dir):
    addresses = [str(path) for path in sorted((data_dir / "formats").rglob("*.jp*g"))]
    on_cpu, in_both = embed(real_model, addresses, EmbedOptions("cuda", nvjpeg=False)), embed(real_model, addresses)
    assert in_both.reasons == on_cpu.reasons
    embedded = on_cpu.outcomes == Outcome.EMBEDDED
    assert not wrong(cosines(in_both.vectors[embedded], on_cpu.vectors[embedded])).any()
