"""The training loop and its checkpoint. A step depends on the state and its number, never on how the run got there."""

import json
import math
import time
from collections.abc import Callable

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from lookalike.errors import LookalikeError
from lookalike.io import storage
from lookalike.progress import log, track
from lookalike.training.recipe import Recipe

CHECKPOINT_EVERY_S = 30.0
_WARM_UP = 0.1
_PROXY_SPEED = 10
"""A proxy is pulled only by the batches that hold its label, so it needs longer strides than the model."""


def optimise(
    loss_of: Callable[[np.random.Generator], Tensor],
    weights: list[nn.Parameter],
    proxies: list[nn.Parameter],
    recipe: Recipe,
    checkpoint: str,
    scale_loss: bool,
) -> list[float]:
    """Train in place, from `checkpoint` if it exists, and return each step's loss. fp16 needs `scale_loss`."""
    groups = [{"params": weights, "speed": 1}, {"params": proxies, "speed": _PROXY_SPEED}]
    optimiser = torch.optim.AdamW(groups, fused=True)
    scaler = torch.amp.GradScaler(weights[0].device.type, enabled=scale_loss)
    curve = _restore(checkpoint, optimiser, scaler)
    if 0 < len(curve) < recipe.steps:  # A round whose guesses are the last one's finds that round's, finished.
        log.info("Resuming from the checkpoint at step %d.", len(curve))
    saved = time.monotonic()
    with track("Training", recipe.steps - len(curve), "steps") as advance:
        for step in range(len(curve), recipe.steps):
            for group in optimiser.param_groups:
                group["lr"] = recipe.learning_rate * group["speed"] * _schedule((step + 0.5) / recipe.steps)
            optimiser.zero_grad()
            loss = loss_of(np.random.default_rng([recipe.seed, step]))
            scaler.scale(loss).backward()
            curve.append(loss.item())
            if not math.isfinite(curve[-1]):
                raise LookalikeError(f"The loss became {curve[-1]} at step {step + 1}. Lower --learning-rate.")
            scaler.step(optimiser)
            scaler.update()
            # The last step is saved too, so that a run which is cut short in a later round doesn't repeat this one.
            if time.monotonic() - saved >= CHECKPOINT_EVERY_S or step + 1 == recipe.steps:
                _save(checkpoint, optimiser, scaler, curve)
                saved = time.monotonic()
            advance(1)
    return curve


def _schedule(done: float) -> float:
    """One cycle: up in a line, then down along a cosine."""
    return done / _WARM_UP if done < _WARM_UP else (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2


def _parameters(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def _save(location: str, optimiser: torch.optim.Optimizer, scaler: torch.amp.GradScaler, curve: list[float]) -> None:
    notes = json.dumps({"curve": curve, "scaler": scaler.state_dict()}).encode()
    tensors = {"notes": torch.frombuffer(bytearray(notes), dtype=torch.uint8)}
    for number, parameter in enumerate(_parameters(optimiser)):
        for name, tensor in {"value": parameter, **optimiser.state[parameter]}.items():
            tensors[f"{number}.{name}"] = tensor.detach().cpu().contiguous()
    storage.write_bytes(location, safetensors.torch.save(tensors))


def _restore(location: str, optimiser: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> list[float]:
    try:
        tensors = safetensors.torch.load(storage.read_bytes(location))
    except FileNotFoundError:
        return []
    except SafetensorError:
        log.warning("The checkpoint is damaged, so training starts again.")
        return []
    notes = json.loads(tensors.pop("notes").numpy().tobytes())
    parameters = _parameters(optimiser)
    for key, tensor in tensors.items():
        number, name = key.split(".")
        parameter = parameters[int(number)]
        if name == "value":
            parameter.detach().copy_(tensor)
        else:
            optimiser.state[parameter][name] = tensor.to(parameter.device, copy=True)
    scaler.load_state_dict(notes["scaler"])
    return notes["curve"]
