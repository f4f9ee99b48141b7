"""Tiny seeded models in the folder layout of plain transformers."""

import json
import string
from pathlib import Path

import pytest

SIDE, PATCH, DIM = 56, 14, 64
SHAPE = {"hidden_size": DIM, "num_hidden_layers": 3, "num_attention_heads": 2}


def make_tiny_model(folder, *, seed=0, family="dinov2", **config):
    """Write a model of 64 dimensions. `family` is dinov2, dinov2_with_registers, clip or siglip."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    processor = {"do_resize": True, "resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    crop = {"do_center_crop": True, "crop_size": {"height": SIDE, "width": SIDE}}
    if family.startswith("dinov2"):
        _write_dinov2(folder, seed, family, config)
        processor |= crop | {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 64}}
    elif family == "clip":
        _write_two_towers(folder, seed, family)
        processor |= crop | {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": SIDE}}
    else:
        _write_two_towers(folder, seed, family)
        processor |= {"image_processor_type": "SiglipImageProcessor", "size": {"height": SIDE, "width": SIDE}}
        processor["resample"] = 2
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _write_dinov2(folder, seed, family, overrides):
    """With NumPy alone, because importing transformers takes seconds."""
    import numpy as np
    from safetensors.numpy import save_file

    config = SHAPE | {"model_type": family, "patch_size": PATCH, "image_size": 5 * PATCH, "mlp_ratio": 2} | overrides
    rng = np.random.default_rng(seed)
    weights = {}

    def draw(name, *shape, scale, around=0.0):
        weights[name] = (around + scale * rng.standard_normal(shape)).astype(np.float32)

    def linear(name, *shape, gain=1.0):
        draw(f"{name}.weight", *shape, scale=gain / np.prod(shape[1:]) ** 0.5)
        draw(f"{name}.bias", shape[0], scale=0.02)

    def norm(name):
        draw(f"{name}.weight", DIM, scale=0.05, around=1.0)
        draw(f"{name}.bias", DIM, scale=0.02)

    draw("embeddings.cls_token", 1, 1, DIM, scale=0.05)
    draw("embeddings.mask_token", 1, DIM, scale=0.05)
    draw("embeddings.position_embeddings", 1, 26, DIM, scale=0.2)
    linear("embeddings.patch_embeddings.projection", DIM, 3, PATCH, PATCH)
    # Blind to plain grey, so that a pale background doesn't drown what is drawn on it.
    patch = weights["embeddings.patch_embeddings.projection.weight"]
    patch -= 0.9 * patch.mean(axis=(1, 2, 3), keepdims=True)
    if family == "dinov2_with_registers":
        config["num_register_tokens"] = 2
        draw("embeddings.register_tokens", 1, 2, DIM, scale=0.2)
    for i in range(config["num_hidden_layers"]):
        block = f"encoder.layer.{i}"
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            linear(f"{block}.attention.{name}", DIM, DIM)
        for n in (1, 2):
            norm(f"{block}.norm{n}")
            draw(f"{block}.layer_scale{n}.lambda1", DIM, scale=0.05, around=0.5 if n == 1 else 0.1)
        if config.get("use_swiglu_ffn"):
            linear(f"{block}.mlp.weights_in", 2 * 88, DIM)
            linear(f"{block}.mlp.weights_out", DIM, 88)
        else:
            linear(f"{block}.mlp.fc1", 2 * DIM, DIM)
            linear(f"{block}.mlp.fc2", DIM, 2 * DIM)
    norm("layernorm")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _write_two_towers(folder, seed, family):
    import tokenizers
    import torch
    import transformers

    vocabulary = {token: i for i, token in enumerate(["<pad>", "<unk>", "<s>", "</s>", *string.ascii_lowercase])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    letters.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 3)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>").save_pretrained(folder)
    tower = SHAPE | {"intermediate_size": 2 * DIM}
    text = {"vocab_size": len(vocabulary), "max_position_embeddings": 32}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tower | text | {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3},
        vision_config=tower | {"image_size": SIDE, "patch_size": PATCH},
        projection_dim=DIM,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformers.AutoModel.from_config(config).save_pretrained(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny-model"))
