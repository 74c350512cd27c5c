import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.data.batches import Batches
from mnistlab.data.dataset import Dataset, Split, channel_statistics
from mnistlab.numerics.kernels.augment import augment


def batches(*overrides, count=100, smallest_batch=1):
    """Each image is filled with its own number."""
    images = np.arange(count, dtype=np.uint8)[:, None, None, None] * np.ones((1, 4, 6, 3), np.uint8)
    split = Split(images, np.arange(count) % 4)
    dataset = Dataset("numbers", split, split, None, tuple("abcd"), "", *channel_statistics(images), {})
    return Batches(dataset, compose(Request("mlp", "mnist", overrides)).config, (4, 6), smallest_batch)


def numbers(source, step):
    scale, shift = 255 * source.prepare.std[0], 255 * source.prepare.mean[0]
    return [
        (batch.images[:, 0, 0, 0] * scale + shift).round().astype(int).tolist()
        for batch in source.training(step)
    ]


def test_every_sample_comes_once_an_epoch_in_an_order_set_by_seed_and_epoch():
    first = numbers(source := batches("trainer.batch_size=32"), 0)
    assert [len(batch) for batch in first] == [32, 32, 32, 4]
    assert sorted(np.concatenate(first)) == list(range(100))
    assert next(source.training(0)).labels.tolist() == [number % 4 for number in first[0]]
    assert numbers(source, 2) == first[2:]
    assert first not in (numbers(source, 4), numbers(batches("trainer.batch_size=32", "seed=1"), 0))


def test_batch_norm_never_gets_a_last_batch_of_one():
    assert [len(batch) for batch in numbers(batches("trainer.batch_size=33", smallest_batch=2), 0)] == [
        33,
        33,
        34,
    ]


def test_validation_is_stratified_independent_of_the_seed_and_kept_out_of_the_statistics():
    source = batches("dataset.validation=0.2")
    held, kept = source.splits["validation"].rows, source.splits["train"].rows
    assert np.bincount(held % 4).tolist() == [5] * 4
    assert sorted(np.concatenate(numbers(source, 0))) == sorted(set(range(100)) - set(held))
    assert source.prepare.mean[0] == pytest.approx(kept.mean() / 255, rel=1e-12)
    assert held.tolist() == batches("dataset.validation=0.2", "seed=9").splits["validation"].rows.tolist()
    assert (
        held.tolist()
        != batches("dataset.validation=0.2", "dataset.split_seed=9").splits["validation"].rows.tolist()
    )


def test_augmentation_is_off_by_default_keyed_and_for_training_only():
    plain, shifted = batches(), batches("augment.crop=1")
    assert (np.ptp(next(plain.training(0)).images, axis=(1, 2, 3)) == 0).all()
    assert np.array_equal(list(shifted.training(0))[1].images, next(shifted.training(1)).images)
    assert not np.array_equal(next(plain.training(0)).images, next(shifted.training(0)).images)
    assert np.array_equal(*(next(each.evaluation(each.splits["test"])).images for each in (plain, shifted)))


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]), st.integers(0, 12), st.integers(0, 11))
def test_augment_is_mirror_then_pad_and_crop_then_cutout(height, width, channels, pad, hole):
    random = np.random.default_rng(0)
    images, rows = random.integers(1, 256, (7, height, width, channels), np.uint8), random.integers(0, 7, 40)
    draws = random.integers([-pad, -pad, 0, -hole, -hole], [pad + 1, pad + 1, 2, height, width], (40, 5))
    for actual, row, (down, right, mirrored, top, left) in zip(
        augment(images, rows, draws, hole), rows, draws, strict=True
    ):
        padded = np.pad(images[row, :, :: -1 if mirrored else 1], [(pad, pad), (pad, pad), (0, 0)])
        expected = padded[pad - down :, pad - right :][:height, :width]
        expected[max(top, 0) : top + hole, max(left, 0) : left + hole] = 0
        np.testing.assert_array_equal(actual, expected)
