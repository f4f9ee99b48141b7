import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from safetensors.numpy import load_file

from lookalike.demo import draw_catalogue
from lookalike.embedding.options import EmbedOptions
from lookalike.errors import LookalikeError, UsageError
from lookalike.images.decoding import content_hash
from lookalike.index.vectors import unit
from lookalike.model.encoder import Encoder
from lookalike.model.head import apply_head, load_head
from lookalike.model.identity import read_info
from lookalike.store.hashes import to_arrow
from lookalike.training import blocks, learner, loop, trainer
from lookalike.training.examples import Examples
from tests.support.models import DIM, make_tiny_model
from tests.training.conftest import NO_HASHES, package, read, trained_on


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    rows = pyarrow.csv.read_csv(draw_catalogue(folder, labels=12, per_label=10, size=96).catalogue)
    addresses = [str(folder / uri) for uri in rows["uri"].to_pylist()]
    table = pa.table({"address": addresses, "label": rows["label"], "validation": np.arange(120) % 10 < 3})
    return Examples(table, None, NO_HASHES, 0)


def stored(labels=400, per_label=3, seed=0):
    """Vectors whose labels hide under a few loud directions. Every fifth label, whole, is for validation."""
    random = np.random.default_rng(seed)
    codes = np.repeat(np.arange(labels), per_label)
    noise = random.normal(size=(len(codes), DIM)) * np.where(np.arange(DIM) < 8, 5, 0.5)
    vectors = unit((random.normal(size=(labels, DIM))[codes] + noise).astype(np.float32)).astype(np.float16)
    hashes = to_arrow(np.array([content_hash(row.tobytes()) for row in vectors], "S16"))
    table = pa.table({"content_hash": hashes, "label": codes.astype(str), "validation": codes % 5 == 0})
    return Examples(table, vectors, NO_HASHES, 0)


def recall_of(vectors, labels, queries):
    scores = vectors @ vectors.T - 9 * np.eye(len(vectors))
    return (labels[scores.argmax(axis=1)] == labels)[queries].mean()


@pytest.mark.parametrize("loss", ["auto", "contrastive", "triplet", "proxynca"])
def test_a_head_helps_on_unseen_labels_of_three_images(tune, base, loss):
    examples = stored()
    result, folder = tune(examples, loss=loss, steps=30)
    labels, validation = (examples.table[name].to_numpy() for name in ("label", "validation"))
    recall = recall_of(apply_head(load_head(folder), examples.vectors), labels, validation)
    assert result.after["recall@1"] == pytest.approx(recall, abs=0.005)
    assert recall > result.before["recall@1"] + 0.3
    assert result.info.backbone == read_info(base).backbone != result.info.fingerprint


def test_a_smaller_head_can_be_trained_again_and_remembers_both_runs(tune):
    first, second = stored(seed=0), stored(seed=1)
    _, folder = tune(first, dim=32, steps=5)
    result, again = tune(second, start=folder, dim=24, steps=5)
    assert load_head(again).shape == (result.info.dim, DIM) == (24, DIM)
    assert trained_on(again) == {each for run in (first, second) for each in run.table["content_hash"].to_pylist()}


def test_training_never_sees_the_validation_images(tune):
    examples = stored()
    changed = np.where(examples.table["validation"].to_numpy()[:, None], stored(seed=1).vectors, examples.vectors)
    assert tune(examples, steps=10)[0].info == tune(replace(examples, vectors=changed), steps=10)[0].info


def test_the_seed_decides_the_run_and_the_order_of_the_images_does_not(tune):
    examples = stored()
    backwards = replace(examples, table=examples.table[::-1], vectors=examples.vectors[::-1].copy())
    first = tune(examples, steps=10)[0].info
    assert first == tune(backwards, steps=10)[0].info != tune(examples, steps=10, seed=1)[0].info


def test_one_proxynca_step_moves_the_proxies(tune, monkeypatch):
    made, make_loss = [], trainer.make_loss

    def spy(name, centres):
        made.extend([make_loss(name, centres), centres.copy()])
        return made[0]

    monkeypatch.setattr(trainer, "make_loss", spy)
    tune(stored(labels=20), loss="proxynca", steps=1)
    assert np.abs(made[0].weight.detach().numpy() - made[1]).max(axis=1).min() > 1e-3


@pytest.mark.parametrize(
    ("augment", "dtype", "loss"),
    [
        (False, torch.float32, "contrastive"),
        (False, torch.float32, "triplet"),
        (False, torch.bfloat16, "proxynca"),
        (True, torch.float16, "infonce"),
    ],
    ids=str,
)
def test_tuned_blocks_retrieve_better_once_packaged(tune, base, pictures, monkeypatch, augment, dtype, loss):
    monkeypatch.setattr(learner, "pick_dtype", lambda *_: dtype)
    result, folder = tune(pictures, augment=augment, loss=loss, steps=60, learning_rate=3e-3)
    images = [read(address) for address in pictures.table["address"].to_pylist()]
    labels, validation = (pictures.table[name].to_numpy() for name in ("label", "validation"))
    before, after = (recall_of(Encoder(each, "cpu").images(images), labels, validation) for each in (base, folder))
    assert (result.before["recall@1"], result.after["recall@1"]) == pytest.approx((before, after), abs=0.06)
    assert after > before + 0.05
    assert trained_on(folder) == set(map(content_hash, images))
    assert json.loads((folder / "training.json").read_text())["curve"] == result.curve
    assert len(ElementTree.parse(folder / "loss.svg").find("{*}polyline").get("points").split()) == 60

    old, new = (load_file(each / "model.safetensors") for each in (base, folder))
    changed = {".".join(name.split(".")[:3]) for name in new if not np.array_equal(old[name], new[name])}
    assert changed == {"encoder.layer.1", "encoder.layer.2", "layernorm.weight", "layernorm.bias"}


@pytest.mark.parametrize("family", ["dinov2", "dinov2_with_registers", "clip", "siglip"])
def test_training_sees_the_vectors_that_search_does(pictures, tmp_path, family):
    start = package(make_tiny_model(tmp_path / "plain", family=family), tmp_path / "packaged")
    addresses = pictures.table["address"].to_pylist()[::10]
    expected = Encoder(start, "cpu", "fp32").images([read(address) for address in addresses])
    for augmenting in (False, True):
        tail = blocks.Blocks(start, 2, augmenting, torch.device("cpu"), torch.float32, tmp_path / "cache")
        for vectors in (tail.load(addresses, EmbedOptions())[1], tail.embed(np.arange(12))):
            assert np.vecdot(vectors.numpy(), expected).min() > 0.999


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_two_tower_models_are_tuned_and_lose_their_text_side(tune, pictures, tmp_path, family):
    start = package(make_tiny_model(tmp_path / "plain", family=family), tmp_path / "packaged")
    result, folder = tune(pictures, start=start, steps=20, dim=16, learning_rate=1e-3)
    assert np.mean(result.curve[-5:]) < np.mean(result.curve[:5])
    assert Encoder(folder, "cpu").images([read(pictures.table["address"][0].as_py())]).shape == (1, 16)
    assert not result.info.text


@pytest.mark.parametrize("augment", [False, True])
def test_a_resumed_run_equals_an_uninterrupted_one(tune, pictures, tmp_path, monkeypatch, augment):
    given = {"steps": 8, "loss": "proxynca", "dim": 16, "augment": augment}
    monkeypatch.setattr(learner, "pick_dtype", lambda *_: torch.float16 if augment else torch.float32)
    whole, _ = tune(pictures, **given)
    steps, forward = [], blocks.Blocks.forward

    def interrupted_once(*arguments):
        steps.append(None)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return forward(*arguments)

    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)
    monkeypatch.setattr(blocks.Blocks, "forward", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tune(pictures, **given)
    assert tune(pictures, **given)[0] == whole
    assert len(steps) == 6 + 3
    assert not list((tmp_path / "checkpoints").iterdir())


def test_a_small_memory_budget_gives_the_same_steps(tune, pictures, monkeypatch):
    monkeypatch.setattr(learner, "pick_dtype", lambda *_: torch.float32)
    assert tune(pictures, steps=4, memory="1MB")[0].curve == pytest.approx(tune(pictures, steps=4)[0].curve, abs=1e-3)


def test_queries_bad_files_and_placeholders_are_not_trained_on(tune, pictures, tmp_path):
    addresses = pictures.table["address"].to_pylist()
    query, placeholder = (content_hash(read(addresses[row])) for row in (5, 15))
    (tmp_path / "broken.jpg").write_bytes(b"not a picture")
    addresses[25], addresses[35], addresses[45] = addresses[15], str(tmp_path / "broken.jpg"), str(tmp_path / "gone")
    addresses[50] = addresses[55]  # A validation image that is also a training image.
    table = pictures.table.set_column(0, "address", pa.array(addresses))
    result, folder = tune(replace(pictures, table=table, queries=np.array([query], "S16")), steps=1)
    assert not trained_on(folder) & {query, placeholder}
    assert (result.counts["training"], result.counts["validation"], result.counts["left_out"]) == (79, 35, 6)


def test_one_label_is_refused(tune):
    with pytest.raises(UsageError, match="at least two labels"):
        tune(stored(labels=2))


def test_a_cache_too_large_for_the_disk_is_refused_before_reading(tune, pictures, tmp_path, monkeypatch):
    usage = blocks.shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(blocks.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LookalikeError, match="--max-images"):
        tune(pictures)
