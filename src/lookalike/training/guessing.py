"""Guessing which product an unlabelled photo shows, in a log that is skewed and holds things that aren't sold."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from lookalike.training.splitting import Rows

_NEIGHBOURS = 6
_HOPS = 5
_REACH = 0.1
"""A neighbour's vote falls to a third for each such step in cosine."""
_BASE_SHARE = 0.4
"""The starting model's say in which photos are neighbours. It has not learnt the last round's mistakes."""
_BEST_PHOTOS = 3
_HANDICAP = 0.5
_EVENNESS = 0.8
"""At most. 0 lets a product take any number of photos, and 1 gives each the same."""
_TEMPERATURE = 0.03
_TOO_COSTLY = 0.03
"""If spreading the photos costs this much cosine on average, the log is not even. Half of it is no such sign."""
_LEAST_SCORE = 0.6
"""Of the median photo's."""


def guess_products(
    photos: NDArray[np.float32], before: NDArray[np.float32], known: NDArray[np.float32], codes: Rows, share: float
) -> Rows:
    """The code of each photo's product, or -1 for all but the surest `share`.

    `before` is the starting model's view of the `photos`. `known` are unit vectors of images of the products `codes`.
    """
    asked = torch.from_numpy(photos)
    places = torch.from_numpy(codes).expand(len(photos), -1)
    scores = torch.full((len(photos), int(codes.max()) + 1), -1.0)
    scores.scatter_reduce_(1, places, asked @ torch.from_numpy(known).T, "amax")
    both = torch.cat([asked * (1 - _BASE_SHARE) ** 0.5, torch.from_numpy(before) * _BASE_SHARE**0.5], dim=1)
    scores = _with_neighbours(scores, both)
    best = scores.amax(dim=1)

    # Spreading undoes the model's favourites, and would also undo the shoppers'. What it costs tells the two apart.
    cost = (best - scores.gather(1, _spread(scores, 1).argmax(dim=1, keepdim=True))[:, 0]).mean()
    sureness, guesses = _spread(scores, float((2 - 2 * cost / _TOO_COSTLY).clamp(0, 1))).max(dim=1)

    doubtful = sureness < sureness.quantile(1 - share).clamp(max=0.99)
    guesses[doubtful | (best < _LEAST_SCORE * best.median())] = -1
    return guesses.numpy()


def _spread(scores: Tensor, strength: float) -> Tensor:
    """Each photo's odds of each product, evened out over the products with a `strength` from 0 to 1."""
    # Some products score high with every photo. Judging each by its few best says little about how popular it is.
    handicaps = strength * _HANDICAP * scores.topk(min(_BEST_PHOTOS, len(scores)), dim=0).values.mean(dim=0)
    odds = ((scores - handicaps) / _TEMPERATURE).softmax(dim=1)
    # Sinkhorn's scaling with a slack marginal: a crowded product gives up only the photos that another fits as well.
    weights = torch.ones(odds.shape[1])
    for _ in range(10):
        crowds = normalize(odds * weights, p=1).mean(dim=0) * len(weights)
        weights = (weights / (crowds + 1e-3)) ** (strength * _EVENNESS)
    return normalize(odds * weights, p=1)


def _with_neighbours(scores: Tensor, photos: Tensor) -> Tensor:
    """Scores passed between photos that are among each other's nearest. A rare product's may have only itself."""
    count = min(_NEIGHBOURS, len(photos))
    found = [(some @ photos.T).topk(count) for some in photos.split(1024)]
    cosines, nearest = (torch.cat(parts) for parts in zip(*found, strict=True))
    mutual = (nearest[nearest] == torch.arange(len(photos))[:, None, None]).any(dim=2)
    mutual[:, 0] = True
    votes = normalize(mutual * ((cosines - 1) / _REACH).exp(), p=1)
    for _ in range(_HOPS):
        scores = embedding_bag(nearest, scores, mode="sum", per_sample_weights=votes)
    return scores
