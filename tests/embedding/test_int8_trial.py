"""When a CPU moves to int8 by itself. A forward pass here gives its input a known cosine, and takes a known time."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lookalike.embedding import int8_trial
from lookalike.embedding.int8_trial import AUDIT_EVERY, TRIAL_IMAGES, WAIT_IMAGES, Int8Trial, trial_for
from lookalike.embedding.options import EmbedOptions
from lookalike.embedding.pipeline import Embedder
from lookalike.images.trials import textured
from lookalike.model import vit
from lookalike.model.identity import folder_info
from lookalike.model.reference import Reference
from lookalike.training import learner
from tests.support.faults import checking_every_image
from tests.support.models import make_tiny_model
from tests.support.pictures import cosines, encoded, write_files

CPU = torch.device("cpu")
UNTIL_TRUSTED = WAIT_IMAGES + 1 + TRIAL_IMAGES


@pytest.fixture
def trial_of(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(int8_trial, "time", SimpleNamespace(thread_time=lambda: clock[0]))

    def forward(cosine, seconds):
        clock[0] += seconds
        return torch.stack([cosine, (1 - cosine**2).sqrt()], dim=1)

    def make(int8_s=0.8):
        return Int8Trial(lambda x: forward(torch.ones_like(x), 1), lambda: lambda x: forward(x, int8_s))

    return make


def in_int8(trial, int8_cosines):
    """For each image, whether it was given int8's vector."""
    return [trial(torch.tensor([cosine]))[0, 0].item() != 1 for cosine in int8_cosines]


def test_no_vector_is_int8_until_it_has_passed_and_then_all_but_the_audited_are(trial_of):
    trial = trial_of()
    assert not any(in_int8(trial, [0.9995] * UNTIL_TRUSTED))
    assert sum(in_int8(trial, [0.9995] * 2 * AUDIT_EVERY)) == trial.int8_images == 2 * AUDIT_EVERY - 2


@pytest.mark.parametrize(
    ("tried", "int8_s"),
    [([0.9992] * TRIAL_IMAGES, 0.8), ([0.9999, 0.996], 0.8), ([math.nan], 0.8), ([], 0.97)],
    ids=["mean", "one-image", "nan", "no-faster"],
)
def test_it_stays_in_floats_for_good_if_the_trial_fails(trial_of, tried, int8_s):
    assert not any(in_int8(trial_of(int8_s), [0.9999] * (WAIT_IMAGES + 1) + tried + [0.9999] * 500))


@pytest.mark.parametrize(("later", "most"), [(0.9988, AUDIT_EVERY), (0.996, AUDIT_EVERY), (math.nan, 0)])
def test_it_goes_back_to_floats_at_the_next_audit_however_long_it_has_done_well(trial_of, later, most):
    trial = trial_of()
    assert in_int8(trial, [0.9996] * 5000)[-1]
    assert sum(in_int8(trial, [later] * 500)) <= most
    assert not any(in_int8(trial, [0.9999] * 500))


def test_one_poor_image_earns_a_second_look_and_no_more(trial_of):
    found = in_int8(trial_of(), [0.9996] * (UNTIL_TRUSTED - 1) + [0.9985, 0.9996, 0.9996])
    assert found[-3:] == [False, False, True]


@pytest.mark.parametrize("load", [lambda: 1 / 0, lambda: lambda _: 1 / 0], ids=["loading", "running"])
def test_int8_that_is_broken_costs_no_image(load, caplog):
    trial = Int8Trial(lambda x: torch.ones(len(x), 1), load)
    assert not any(in_int8(trial, [0.9999] * 200))
    assert not caplog.text


def test_only_a_known_family_of_modest_size_is_tried_and_only_on_a_cpu(package):
    info = folder_info(package)
    assert trial_for(None, package, info, CPU)
    assert not trial_for(None, package, info, torch.device("cuda"))
    assert not trial_for(None, package, replace(info, family="clip"), CPU)
    assert not trial_for(None, package, replace(info, backbone_dim=1024), CPU)


@pytest.mark.parametrize(("family", "rounded_blocks"), [("dinov2", 3), ("siglip-tower", 2)])
def test_siglip_keeps_its_earlier_half_in_floats(tmp_path, monkeypatch, family, rounded_blocks):
    folder, layers = make_tiny_model(tmp_path, family=family, num_hidden_layers=4), []
    monkeypatch.setattr(vit, "int8_linear", lambda *arguments: layers.append(arguments))
    trial_for(None, folder, folder_info(folder), CPU)._load_int8()
    assert len(layers) == 4 * rounded_blocks


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_worker_says_which_shards_have_int8_and_fp32_means_fp32(package, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(int8_trial, "_LEAST_GAIN", 0)
    files = [encoded(textured((90 + 9 * seed, 70), seed, 9), "PNG") for seed in range(8)]
    addresses = write_files(tmp_path, files)
    with Embedder(package, EmbedOptions("cpu", 1, precision=precision)) as embedder:
        first, _ = embedder.embed(addresses), embedder.embed(addresses * 16)
        with checking_every_image():
            last = embedder.embed(addresses)
    assert (first.precision, last.precision) == (embedder.precision, "int8" if precision == "auto" else "fp32")
    assert cosines(last.vectors, Reference(package).images(files)).min() > 0.999


def test_what_a_head_trains_on_is_the_same_in_every_run(package, tmp_path, monkeypatch):
    monkeypatch.setattr(int8_trial, "_LEAST_GAIN", 0)
    addresses = write_files(tmp_path, [encoded(textured((90, 70), 0, 9), "PNG")]) * 2 * UNTIL_TRUSTED
    vectors = learner._embedded(package, addresses, EmbedOptions("cpu", 1))[1]
    with Embedder(package, EmbedOptions("cpu", 1, tries_int8=False)) as embedder:
        assert (vectors == embedder.embed(addresses).vectors).mean() > 0.99  # A batch's size can move a last bit.
