"""The losses, and the choice among them. Every distance is Euclidean, between unit vectors."""

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_metric_learning import losses, miners
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lookalike.settings.training import LossName
from lookalike.training.batches import is_crowded
from lookalike.training.splitting import FEW_IMAGES

TRIPLET_MARGIN = 0.2
_TEMPERATURE = 0.1
_SEARCH_TEMPERATURE = 0.07
_MAX_PROXIES = 10_000


def choose_loss(sizes: NDArray[np.int64], batch_size: int, per_label: int) -> tuple[LossName, str]:
    """The loss for labels with these numbers of images, and the reason."""
    typical = int(np.median(sizes))
    shape = f"{len(sizes):,} labels, typically of {typical:,} images"
    if typical < FEW_IMAGES:
        return "infonce", f"{shape}: too few images to learn a proxy for each, so images are compared in pairs"
    if len(sizes) > _MAX_PROXIES:
        return "infonce", f"{shape}: too many labels to learn a proxy for each, so images are compared in pairs"
    if is_crowded(len(sizes), batch_size, per_label):
        return "proxynca", f"{shape}: a batch holds few of them, and proxies set each image against them all"
    return "infonce", f"{shape}: a batch holds enough of them to compare images directly"


def make_loss(name: LossName, centres: NDArray[np.float32]) -> nn.Module:
    """A module from (vectors, codes) to a scalar. `centres` (labels, dim) are the labels' unit mean vectors."""
    if name == "contrastive":
        return losses.ContrastiveLoss(pos_margin=0, neg_margin=1)
    if name == "triplet":
        return SemiHardTripletLoss()
    if name == "infonce":
        return losses.SupConLoss(temperature=_TEMPERATURE)
    # The squared distance is 2 - 2 cos, so this scale is the same temperature.
    loss = losses.ProxyNCALoss(len(centres), centres.shape[1], softmax_scale=1 / (2 * _TEMPERATURE))
    # From random proxies, the first steps would pull a good model apart.
    loss.weight.data.copy_(torch.from_numpy(centres))
    return loss


class SearchLoss(nn.Module):
    """InfoNCE as a search asks it: each view must find its product's photo among those of the whole catalogue.

    A batch has each product's catalogue photo, and then its views. Other products have their `anchors`, the vectors
    that their photos had at the start.
    """

    def __init__(self, anchors: Tensor, codes: Tensor) -> None:
        super().__init__()
        self._anchors, self._codes = anchors, codes

    def forward(self, vectors: Tensor, codes: Tensor) -> Tensor:
        is_sought = torch.cat([codes.new_ones(1, dtype=torch.bool), codes[1:] != codes[:-1]])
        catalogue = torch.cat([vectors[is_sought], self._anchors[~torch.isin(self._codes, codes)]])
        answers = is_sought.cumsum(0)[~is_sought] - 1
        return cross_entropy(vectors[~is_sought] @ catalogue.T / _SEARCH_TEMPERATURE, answers)


class SemiHardTripletLoss(nn.Module):
    """The triplet loss where d(a, p) < d(a, n) < d(a, p) + margin. An anchor without a positive is only a negative."""

    def __init__(self) -> None:
        super().__init__()
        # The library's upper bound is inclusive, so it gets the next number down.
        below = float(np.nextafter(np.float32(TRIPLET_MARGIN), np.float32(0)))
        self.miner = miners.TripletMarginMiner(margin=below, type_of_triplets="semihard")
        self.loss = losses.TripletMarginLoss(margin=TRIPLET_MARGIN)

    def forward(self, vectors: Tensor, codes: Tensor) -> Tensor:
        return self.loss(vectors, codes, self.miner(vectors, codes))
