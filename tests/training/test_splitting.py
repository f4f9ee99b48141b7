import numpy as np
import pyarrow as pa
import pytest

from lookalike.training.splitting import split


def divide(sizes, *, reserve=True, max_images=10**6, seed=0, order=slice(None), **more):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    ids = np.char.add("image-", np.arange(len(labels)).astype(str))[order]
    labels = labels[order]
    names = pa.array(labels.astype(str)).dictionary_encode()
    parts = split(pa.chunked_array([ids]), names, reserve=reserve, max_images=max_images, seed=seed, **more)
    return parts, labels, ids


def test_large_labels_give_some_images_to_each_part():
    parts, labels, _ = divide([40] * 60)
    assert sorted(np.concatenate([parts.training, parts.validation, parts.reserved])) == list(range(2400))
    assert set(np.bincount(labels[parts.reserved])) == {8}
    assert set(np.bincount(labels[parts.validation])) <= {3, 4}


def test_small_labels_are_never_divided():
    parts, labels, _ = divide([2, 3] * 1500 + [50] * 4 + [1] * 100)
    small = [set(labels[rows]) - set(range(3000, 3004)) for rows in (parts.training, parts.validation, parts.reserved)]
    assert sum(map(len, small)) == 3000
    assert set().union(*small) == set(range(3000))
    assert len(parts.reserved) == pytest.approx(7700 / 5, rel=0.05)


def test_a_modest_catalogue_still_reserves_enough_for_a_rollout():
    assert len(divide([3] * 400)[0].reserved) >= 390


def test_nothing_is_reserved_beside_held_out_queries():
    parts, _, _ = divide([20] * 10, reserve=False)
    assert (len(parts.training), len(parts.validation), len(parts.reserved)) == (180, 20, 0)


def test_the_reserve_ignores_the_seed_and_the_order_of_the_catalogue():
    first, _, ids = divide([3, 30] * 50)
    second, _, shuffled = divide([3, 30] * 50, seed=1, order=np.random.default_rng(0).permutation(1650))
    assert set(ids[first.reserved]) == set(shuffled[second.reserved])
    assert set(ids[first.validation]) != set(shuffled[second.validation])


@pytest.mark.parametrize(("sizes", "labels_kept"), [([5000] + [20] * 20, 21), ([3] * 5000, 166), ([100] * 200, 62)])
def test_a_sample_keeps_each_image_with_its_positives(sizes, labels_kept):
    parts, labels, _ = divide(sizes, max_images=500)
    counts = np.unique(labels[np.concatenate([parts.training, parts.validation])], return_counts=True)[1]
    assert 490 <= counts.sum() <= 500
    assert len(counts) == labels_kept
    assert counts.min() >= 3


def test_with_scenes_every_product_is_trained_on_however_few_its_photos():
    parts, labels, _ = divide([1, 2, 3] * 40 + [30] * 20, max_scenes=1000)
    assert set(labels[parts.training]) == set(range(140))
    assert set(labels[parts.reserved]) == set(labels[parts.validation]) == set(range(120, 140))


@pytest.mark.parametrize("size", [1, 2])
def test_a_large_catalogue_gives_as_many_products_as_the_scenes_go_round_and_first_those_asked_for(size):
    parts, labels, _ = divide([size] * 100_000, max_scenes=400, first=np.array([7, 99_999]))
    assert len(parts.training) == 100 * size
    assert len(set(labels[parts.training]) | {7, 99_999}) == 100


def test_with_scenes_a_product_is_given_up_only_for_a_reserve_that_can_pass_the_gate():
    parts, labels, _ = divide([5] * 40, max_scenes=2400)
    assert len(parts.training) == len(labels)
    parts, labels, _ = divide([5] * 200, max_scenes=2400)
    assert len(parts.reserved) >= 189
    assert len(parts.training) + len(parts.reserved) == len(labels)
