"""From a packaged model and example images to a tuned, packaged model."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lookalike.embedding.options import EmbedOptions
from lookalike.index.exact import exact_search
from lookalike.index.vectors import ArrayVectors
from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.model.identity import read_info
from lookalike.model.packaging import package_tuned
from lookalike.progress import log
from lookalike.quality.labels import KS, Side, rank
from lookalike.quality.trained_on import write_trained_on
from lookalike.records.model import TRAINING_FILE, ModelInfo
from lookalike.settings.training import TrainingSettings
from lookalike.training.batches import Batches, SearchBatches
from lookalike.training.curve import CURVE_FILE, svg
from lookalike.training.examples import Examples, Roles, select
from lookalike.training.guessing import guess_products
from lookalike.training.learner import Learner
from lookalike.training.loop import optimise
from lookalike.training.losses import SearchLoss, make_loss
from lookalike.training.making import make_scenes
from lookalike.training.projection import label_means, starting_head
from lookalike.training.recipe import Recipe, choose_recipe
from lookalike.training.splitting import Rows

_GUESSED_SHARES = 0.75, 0.85, 0.9
"""Each round guesses with the last one's model, and trains afresh, so that an early mistake isn't learnt for good."""


@dataclass(frozen=True)
class TrainingResult:
    """Also saved with the model, as `training.json`."""

    info: ModelInfo
    base: str
    """The fingerprint of the model that training started from."""
    recipe: Recipe
    counts: dict[str, int]
    before: dict[str, float]
    """Label recall of the validation images, searched among the others. Empty if there are none."""
    after: dict[str, float]
    curve: list[float]


def finetune(
    base: Path,
    examples: Examples,
    settings: TrainingSettings,
    options: EmbedOptions,
    *,
    checkpoints: str,
    scratch: Path,
    dest: Path,
) -> TrainingResult:
    """Train from the packaged model `base` and package the result in `dest`. The same call again resumes."""
    info = read_info(base)
    scenes = make_scenes(examples, settings.seed, options, scratch / "scenes")
    others = examples.photos["address"].to_pylist() + scenes.addresses
    learner = Learner(base, examples, others, settings, options, scratch / "cache")
    roles = given = select(examples, learner.hashes, scenes.sources)
    rounds = [_train(learner, roles, settings, info, checkpoints)]
    for share in _GUESSED_SHARES if len(given.unlabelled) else ():
        roles = _with_guesses(learner, given, share)
        learner.keep(0)
        rounds.append(_train(learner, roles, settings, info, checkpoints))
    recipe, curve, _ = rounds[-1]
    log.info("Loss: %s (%s).", recipe.loss, recipe.why)

    seen = np.concatenate([roles.validation, roles.catalogue])
    before, after = (
        _recall(vectors(seen), roles.codes[seen], len(roles.validation), settings.device)
        if len(roles.validation)
        else {}
        for vectors in (learner.before, learner.now)
    )
    changed = {key: weight.detach().cpu() for key, weight in learner.blocks.weights.items()} if learner.blocks else None
    name = f"{info.name.removesuffix('+' + settings.train)}+{settings.train}"
    made = package_tuned(base, dest, name=name, weights=changed, head=learner.matrix)
    # A photo that got no guess has still had its say in the others'.
    seen = np.concatenate([seen, given.labelled, given.unlabelled])
    counts = {
        "training": len(roles.catalogue),
        "labels": len(np.unique(roles.codes[roles.catalogue])),
        "validation": len(roles.validation),
        "reserved": examples.reserved,
        "left_out": len(examples.table) + len(examples.photos) - len(seen),
        "scenes": len(roles.scenes),
        "cut_out": scenes.cut_out,
        "altered": scenes.altered,
        "labelled_photos": len(given.labelled),
        "unlabelled_photos": len(given.unlabelled),
        "guessed_photos": len(roles.labelled) - len(given.labelled),
    }
    result = TrainingResult(made, info.fingerprint, recipe, counts, before, after, curve)
    products = learner.hashes[roles.catalogue]
    write_trained_on(dest, base, learner.hashes[seen], {"product": products, "scenes": scenes.sources})
    (dest / TRAINING_FILE).write_text(json.dumps(asdict(result), indent=2) + "\n")
    (dest / CURVE_FILE).write_text(svg(curve, recipe.loss))
    for _, _, checkpoint in rounds:
        storage.delete(checkpoint)
    return result


def _train(
    learner: Learner, roles: Roles, settings: TrainingSettings, base: ModelInfo, checkpoints: str
) -> tuple[Recipe, list[float], str]:
    """One round, from the base model's weights. Also gives each step's loss, and the round's checkpoint."""
    rows = roles.training
    codes = roles.codes[rows]
    recipe = choose_recipe(settings, learner.inputs, roles, learner.mostly_views)
    targets = torch.from_numpy(codes)
    head = starting_head(learner.base_head, learner.frozen[rows], targets, settings.dim, whiten=not learner.blocks)
    with torch.no_grad():
        means = label_means(learner.frozen[rows], targets)
        centres = (head(means) if head else normalize(means)).numpy()
        anchors = learner.frozen[roles.catalogue] if recipe.hold or learner.mostly_views else means[:0]
        anchors = (head(anchors) if head else anchors).to(learner.device)
    learner.head = head.to(learner.device) if head else None
    batches = (
        SearchBatches(roles, centres, recipe.batch_size, recipe.per_label)
        if len(rows) > len(roles.catalogue)
        else Batches(codes, centres, recipe.batch_size, recipe.per_label)
    )
    loss: torch.nn.Module
    if recipe.loss == "infonce" and learner.mostly_views and isinstance(batches, SearchBatches):
        loss = SearchLoss(anchors, targets[: len(anchors)].to(learner.device))
    else:
        loss = make_loss(recipe.loss, centres).to(learner.device)

    def loss_of(random: np.random.Generator) -> Tensor:
        batch = batches.draw(random)
        vectors = learner.forward(rows[batch], random)
        total = loss(vectors, targets[batch].to(learner.device))
        if recipe.hold:
            held = np.flatnonzero(batch < len(anchors)).tolist()
            total = total + recipe.hold * (1 - torch.linalg.vecdot(vectors[held], anchors[batch[held]])).mean()
        return total

    run = repr((base.fingerprint, recipe, settings.dim, learner.dtype)).encode()
    run = hashlib.sha256(run + learner.hashes[rows].tobytes() + codes.tobytes()).digest()
    checkpoint = join(checkpoints, f"{run[:8].hex()}.safetensors")
    proxies = list(loss.parameters())
    curve = optimise(loss_of, learner.weights, proxies, recipe, checkpoint, learner.dtype == torch.float16)
    learner.keep(recipe.kept)
    return recipe, curve, checkpoint


def _with_guesses(learner: Learner, given: Roles, share: float) -> Roles:
    known = np.concatenate([given.catalogue, given.labelled])
    codes = given.codes.copy()
    photos, before = learner.now(given.unlabelled), learner.before(given.unlabelled)
    codes[given.unlabelled] = guess_products(photos, before, learner.now(known), codes[known], share)
    guessed = given.unlabelled[codes[given.unlabelled] >= 0]
    return replace(given, codes=codes, labelled=np.concatenate([given.labelled, guessed]))


def _recall(vectors: np.ndarray, codes: Rows, queries: int, device: str) -> dict[str, float]:
    """Recall of the first `queries` rows, each searched among all the other rows."""
    gallery = ArrayVectors(vectors)
    keys = np.arange(len(vectors), dtype=np.uint64)
    labels = pa.chunked_array([codes])
    side = Side(lambda asked, k: exact_search(asked, gallery, k, device), keys, {"label": labels}, vectors[:queries])
    return rank([side], keys[:queries], {"label": labels[:queries]}, None, max(KS))[0].metrics().get("label", {})
