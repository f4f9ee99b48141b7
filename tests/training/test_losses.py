import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from lookalike.training.batches import Batches
from lookalike.training.losses import TRIPLET_MARGIN, SemiHardTripletLoss, choose_loss, make_loss


def unit(*shape):
    return normalize(torch.randn(*shape, generator=torch.Generator().manual_seed(0)))


def test_mined_triplets_are_those_of_a_plain_loop():
    vectors, codes = unit(14, 8), torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 3, 4, 5])
    distance = (vectors[:, None] - vectors).norm(dim=2)
    expected = {
        (a, p, n)
        for a, p, n in itertools.permutations(range(14), 3)
        if codes[a] == codes[p] != codes[n] and distance[a, p] < distance[a, n] < distance[a, p] + TRIPLET_MARGIN
    }
    loss = SemiHardTripletLoss()
    assert set(map(tuple, torch.stack(loss.miner(vectors, codes), 1).tolist())) == expected
    mean = np.mean([distance[a, p] - distance[a, n] + TRIPLET_MARGIN for a, p, n in expected])
    assert loss(vectors, codes).item() == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize(("negative", "mined"), [(0.0, 0), (0.1, 2), (TRIPLET_MARGIN, 0)])
def test_both_bounds_of_semi_hard_are_strict(negative, mined):
    miner = SemiHardTripletLoss().miner
    miner.distance.compute_mat = lambda *_: torch.tensor([[0, 0, negative], [0, 0, negative], [negative, negative, 0]])
    assert len(miner(unit(3, 4), torch.tensor([0, 0, 1]))[0]) == mined


@pytest.mark.parametrize("name", ["contrastive", "triplet", "infonce", "proxynca"])
@pytest.mark.parametrize("codes", [[0, 1, 2, 3], [0, 0, 1, 2], [0, 0, 0, 0]])
def test_anchors_without_a_positive_or_a_negative_give_finite_gradients(name, codes):
    vectors = unit(4, 8)[[0, 0, 1, 2]].requires_grad_()
    make_loss(name, unit(4, 8).numpy())(vectors, torch.tensor(codes)).backward()
    assert vectors.grad.isfinite().all()


@pytest.mark.parametrize(
    ("sizes", "loss", "reason"),
    [
        ([2, 3] * 2000, "infonce", "too few images"),
        ([30] * 80, "infonce", "holds enough"),
        ([30] * 900, "proxynca", "holds few"),
        ([10] * 20_000, "infonce", "too many labels"),
    ],
)
def test_auto_follows_the_shape_of_the_labels_and_says_why(sizes, loss, reason):
    chosen, why = choose_loss(np.array(sizes), 64, 2)
    assert chosen == loss
    assert reason in why


def test_batches_draw_labels_alike_whatever_their_size():
    codes = np.repeat(np.arange(12), [500] + [4] * 11)
    batches = Batches(codes, unit(12, 8).numpy(), 16, 4)
    drawn = [batches.draw(np.random.default_rng(step)) for step in range(600)]
    assert all(len(set(batch)) == 16 and set(np.bincount(codes[batch])) <= {0, 4} for batch in drawn)
    assert np.bincount(codes[np.concatenate(drawn)]) == pytest.approx([800] * 12, rel=0.2)


def test_among_thousands_of_labels_rivals_meet_in_a_batch():
    codes = np.repeat(np.arange(3000), 2)
    twins = normalize(unit(1500, 32).repeat_interleave(2, 0) + 0.1 * unit(3000, 32))
    labels = set(codes[Batches(codes, twins.numpy(), 64, 2).draw(np.random.default_rng(0))])
    assert len(labels) == 32
    assert sum(label ^ 1 in labels for label in labels) >= 28
