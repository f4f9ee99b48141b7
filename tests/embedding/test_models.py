import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from lookalike.errors import UsageError
from lookalike.model import survey
from lookalike.model.backbone import load_backbone
from lookalike.model.encoder import Encoder
from lookalike.model.identity import read_info
from lookalike.model.packaging import package_model, package_tuned
from lookalike.model.reference import Reference
from lookalike.model.sources import resolve_model
from tests.support.models import make_tiny_model
from tests.support.pictures import cosines, encoded, picture, turned
from tests.support.servers import QuietHandler

KINDS = {
    "dinov2": {},
    "swiglu": {"use_swiglu_ffn": True},
    "registers": {"family": "dinov2_with_registers"},
    "clip": {"family": "clip"},
    "siglip": {"family": "siglip"},
}
PICTURES = [picture(seed, size) for seed, size in enumerate([(160, 120), (91, 203), (64, 64), (30, 41), (333, 200)])]


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind, options in KINDS.items():
        package_model(resolve_model(str(make_tiny_model(root / f"{kind}-source", **options)), None, root), root / kind)
    return root


def plain_transformers(folder, images):
    from transformers import AutoImageProcessor, AutoModel, CLIPVisionModelWithProjection

    pixels = AutoImageProcessor.from_pretrained(folder, backend="pil")(images, return_tensors="pt").pixel_values
    with torch.no_grad():
        if json.loads((folder / "config.json").read_text())["model_type"] == "clip_vision_model":
            return CLIPVisionModelWithProjection.from_pretrained(folder)(pixels).image_embeds.numpy()
        model = AutoModel.from_pretrained(folder)
        return getattr(model, "get_image_features", model)(pixels).pooler_output.numpy()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("precision", "floor"), [("fp32", 0.99999), ("auto", 0.999)])
def test_vectors_match_plain_transformers(packaged, kind, precision, floor, caplog):
    found = Encoder(packaged / kind, precision=precision).images([encoded(image, "PNG") for image in PICTURES])
    assert cosines(found, plain_transformers(packaged / f"{kind}-source", PICTURES)).min() > floor
    assert np.allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
    assert not caplog.text  # A fallback would match too.


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_is_plain_transformers(packaged, kind):
    found = Reference(packaged / kind).images([encoded(image, "PNG") for image in PICTURES])
    assert cosines(found, plain_transformers(packaged / f"{kind}-source", PICTURES)).min() > 0.999999


@pytest.mark.parametrize("kind", ["dinov2", "clip", "siglip"])
def test_padded_vectors_match_the_reference(packaged, kind, tmp_path):
    package_model(resolve_model(str(packaged / kind), "pad", tmp_path), tmp_path)
    files = [encoded(image, "PNG") for image in PICTURES]
    found = Reference(tmp_path).images(files)
    assert cosines(found, Encoder(tmp_path, "cpu", "fp32").images(files)).min() > 0.99999
    assert cosines(found, Reference(packaged / kind).images(files)).min() < 0.99


@pytest.mark.parametrize("kind", KINDS)
def test_the_layers_that_a_gpu_uses_match_too(packaged, kind, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr("lookalike.model.proof.pick_dtype", lambda *_: torch.float16)
    found = Encoder(packaged / kind, "cpu").images(PICTURES)
    assert cosines(found, plain_transformers(packaged / kind, PICTURES)).min() > 0.9999
    assert not caplog.text


def test_the_lean_forward_pass_compiles_as_one_graph(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    encoder = Encoder(tiny_model, "cpu", "fp32")
    pixels = torch.stack([encoder.pixels(image).permute(1, 2, 0) for image in PICTURES])
    with torch.no_grad():
        found = torch.compile(encoder._forward, backend="aot_eager", fullgraph=True)(pixels)
    assert cosines(found, encoder.images(PICTURES)).min() > 0.99999


@pytest.mark.parametrize("kind", KINDS)
def test_a_package_has_its_sources_fingerprint_and_a_true_test_vector(packaged, kind):
    folder = packaged / kind
    source = resolve_model(str(packaged / f"{kind}-source"), None, packaged).info
    assert read_info(folder) == source == resolve_model(str(folder), None, packaged).info
    expected = json.loads((folder / "test-vector.json").read_text())["vector"]
    assert cosines(plain_transformers(folder, [Image.open(folder / "test-image.png")])[0], expected) > 0.99999


@pytest.mark.parametrize("kind", KINDS)
def test_a_tuned_model_is_what_was_trained_and_loads_with_plain_transformers(packaged, kind, tmp_path):
    backbone = load_backbone(packaged / kind)
    pixels = torch.stack([Encoder(packaged / kind).pixels(image) for image in PICTURES])
    backbone.finish(backbone.tokens(pixels, 2).detach(), 2)[:, 0].sum().backward()
    torch.optim.SGD(backbone.blocks[2:].parameters(), lr=0.02).step()
    changed = {name: value for name, value in backbone.state_dict().items() if ".2." in name}
    info = package_tuned(packaged / kind, tmp_path, name="tuned", weights=changed, head=None)
    trained = backbone(pixels).detach()
    assert cosines(Encoder(tmp_path, precision="fp32").images(PICTURES), trained).min() > 0.99999
    assert cosines(plain_transformers(tmp_path, PICTURES), trained).min() > 0.99999
    assert cosines(Reference(tmp_path).images([encoded(image, "PNG") for image in PICTURES]), trained).min() > 0.99999
    assert cosines(plain_transformers(packaged / kind, PICTURES), trained).min() < 0.9999
    assert info.backbone != read_info(packaged / kind).backbone
    with pytest.raises(UsageError, match="Text search needs"):
        Encoder(tmp_path).texts(["a mug"])


def test_a_head_keeps_its_backbone_and_projects_its_vectors(packaged, tmp_path):
    base, head = packaged / "siglip", np.random.default_rng(0).standard_normal((16, 64))
    info = package_tuned(base, tmp_path, name="head", weights=None, head=head)
    assert (info.backbone, info.dim, info.backbone_dim, info.text) == (read_info(base).backbone, 16, 64, False)
    assert info.fingerprint != info.backbone
    assert resolve_model(str(tmp_path), None, tmp_path).info == info
    found = Encoder(tmp_path, precision="fp32").images(PICTURES)
    assert cosines(found, plain_transformers(base, PICTURES) @ head.T).min() > 0.99999


@pytest.mark.parametrize(("kind", "padding"), [("clip", "do_not_pad"), ("siglip", "max_length")])
def test_text_matches_plain_transformers_whatever_shares_its_batch(packaged, kind, padding):
    from transformers import AutoModel, AutoTokenizer

    folder, texts = packaged / kind, ["Mug", "a bunch of bananas", "long " * 50]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    for text, found in zip(texts, Encoder(folder).texts(texts), strict=True):
        ids = tokenizer(text.lower(), padding=padding, truncation=True, max_length=32, return_tensors="pt").input_ids
        assert cosines(found, model.get_text_features(ids).pooler_output[0].detach()) > 0.99999


def test_an_open_image_is_seen_as_its_bytes_are(tiny_model, tmp_path):
    (path := tmp_path / "side.png").write_bytes(turned(picture(), 6, "PNG"))
    encoder = Encoder(tiny_model)
    assert torch.equal(encoder.pixels(Image.open(path)), encoder.pixels(path.read_bytes()))
    assert torch.equal(encoder.pixels(Image.open(path)), encoder.pixels(picture()))


def test_the_fingerprint_follows_weights_and_preprocessing_not_the_path(packaged, tmp_path):
    def fingerprint(fit=None):
        return resolve_model(str(folder), fit, tmp_path).info.fingerprint

    folder = shutil.copytree(packaged / "dinov2", tmp_path / "copy")
    seen = [fingerprint(), fingerprint("pad")]
    assert seen[0] == read_info(packaged / "dinov2").fingerprint
    make_tiny_model(folder, seed=1)
    seen.append(fingerprint())
    edit_json(folder / "preprocessor_config.json", image_mean=[0.4] * 3)
    assert len({*seen, fingerprint()}) == 4


def test_a_package_keeps_its_fit(tiny_model, tmp_path):
    package_model(resolve_model(str(tiny_model), "pad", tmp_path), tmp_path / "padded")
    assert resolve_model(str(tmp_path / "padded"), None, tmp_path).info.preprocessing.fit == "pad"


def test_a_model_resolves_from_a_prefix(tiny_model, tmp_path):
    fsspec.filesystem("memory").put(str(tiny_model), f"/{tmp_path.name}/model", recursive=True)
    found = resolve_model(f"memory://{tmp_path.name}/model", None, tmp_path)
    assert found.info.fingerprint == resolve_model(str(tiny_model), None, tmp_path).info.fingerprint


def in_hub_cache(model, cache, monkeypatch, revision="main"):
    """Make a model's folder the cached `shop/tiny`, and return its commit."""
    repository, commit = cache / "models--shop--tiny", ("a1" if revision == "main" else "b2") * 20
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    return commit


def test_a_hub_model_of_a_new_family_is_surveyed_once(tmp_path, monkeypatch):
    folder = make_tiny_model(tmp_path / "vit", family="vit")
    in_hub_cache(folder, tmp_path, monkeypatch)
    with mock.patch.object(survey, "survey_preprocessing", wraps=survey.survey_preprocessing) as surveys:
        found = resolve_model("shop/tiny", None, tmp_path)
    assert surveys.call_count == 1
    assert found.info.fingerprint == resolve_model(str(folder), None, tmp_path).info.fingerprint


def test_a_hub_model_with_only_pickled_weights_says_where_safetensors_are(tmp_path, monkeypatch):
    folder = make_tiny_model(tmp_path / "clip", family="clip")
    converted = in_hub_cache(folder, tmp_path, monkeypatch, "refs/pr/7")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    in_hub_cache(folder, tmp_path, monkeypatch)
    with pytest.raises(UsageError, match=r"shop/tiny@refs/pr/NUMBER\. Or use laion/CLIP"):
        resolve_model("shop/tiny", None, tmp_path)
    assert resolve_model("shop/tiny@refs/pr/7", None, tmp_path).info.revision == converted


def test_a_hub_timeout_that_means_never_still_lets_it_connect(serve, tmp_path):
    asked = []

    class Empty(QuietHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

    script = "import pathlib, lookalike.model.sources as s; s.resolve_model('shop/tiny', None, pathlib.Path())"
    hub = {"HF_ENDPOINT": serve(handler=Empty), "HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": "1500000000"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | hub, capture_output=True)
    assert "/shop/tiny/resolve/main/config.json" in asked


def test_a_cached_hub_model_resolves_offline_to_its_commit_without_torch(tiny_model, tmp_path, monkeypatch):
    commit = in_hub_cache(tiny_model, tmp_path, monkeypatch)
    script = """
import pathlib, sys
from lookalike.model.sources import resolve_model
info = resolve_model("shop/tiny", None, pathlib.Path()).info
print(info.name, info.revision, "torch" in sys.modules or "transformers" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (run.stdout.split(), run.stderr) == (["shop/tiny", commit, "False"], "")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"half a download"), "is damaged"),
        (lambda folder: edit_json(folder / "config.json", model_type=None), "to name a model_type"),
        (lambda folder: edit_json(folder / "config.json", model_type="resnet"), "lacks weights"),
        (lambda folder: edit_json(folder / "config.json", model_type="home-made"), "own code are never run"),
        (lambda folder: edit_json(folder / "config.json", architecture="hf-hub:a/b", pretrained_cfg={}), "own folder"),
        (shutil.rmtree, "config.json"),
    ],
)
def test_an_unusable_model_is_refused_with_the_cause(tmp_path, spoil, message):
    spoil(make_tiny_model(tmp_path / "model"))
    with pytest.raises(UsageError, match=message):
        resolve_model(str(tmp_path / "model"), None, tmp_path)


@pytest.mark.parametrize("kind", ["dinov2", "siglip"])
@pytest.mark.parametrize("part", ["weight", "bias"])
def test_missing_weights_are_not_made_up(packaged, tmp_path, kind, part):
    folder = shutil.copytree(packaged / kind, tmp_path / "model")
    weights = load_file(packaged / kind / "model.safetensors")
    save_file({k: v for k, v in weights.items() if f"1.mlp.fc1.{part}" not in k}, folder / "model.safetensors")
    with pytest.raises(UsageError, match="lacks weights"):
        Encoder(folder).images(PICTURES)


def test_real_photos_are_within_tolerance_of_transformers(data_dir, real_model):
    paths = sorted((data_dir / "photos").glob("*.jpg"))
    found = Encoder(real_model).images([path.read_bytes() for path in paths])
    agreement = cosines(found, plain_transformers(real_model, [Image.open(path).convert("RGB") for path in paths]))
    assert agreement.mean() >= 0.999
    assert agreement.min() >= 0.99
