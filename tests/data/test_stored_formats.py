"""Receipts depend on everything pinned here. A failure means that old runs no longer replay."""

import hashlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mnistlab.data.dataset import channel_statistics, stratified_split
from mnistlab.data.names import natural_order
from mnistlab.data.pixels import resize, to_channels
from tests.data.samples import digits, write_npz

sides = st.integers(1, 70)


def noise(*shape):
    return np.frombuffer(hashlib.shake_128(b"noise").digest(int(np.prod(shape))), np.uint8).reshape(shape)


def test_the_digest_is_the_documented_hash(tmp_path, load):
    splits = digits()
    splits = {"train": splits["train"], "validation": digits(test=1)["test"], "test": splits["test"]}
    expected = hashlib.sha256()
    for name, (images, labels) in splits.items():
        expected.update(f"{name} {len(images)} 28 28 1\n".encode() + images.tobytes())
        expected.update(labels.astype("<i8").tobytes())
    assert load(write_npz(tmp_path / "a.npz", splits)).digest == expected.hexdigest()


@pytest.mark.parametrize(
    ("size", "channels", "digest"),
    [(None, None, "ea417968bbc9b8a3"), ((17, 40), 3, "7c6fac45dcf69c7b"), ((40, 17), 1, "fb5083e6a56cb51c")],
)
def test_the_sample_and_its_transforms_are_pinned(load, size, channels, digest):
    assert load("mnist-mini", size=size, channels=channels).digest[:16] == digest


def test_the_split_rule_is_pinned():
    assert stratified_split(np.arange(40) % 3, 1 / 8, seed=0)[1].tolist() == [0, 1, 2, 21, 38]


def test_natural_order_is_pinned():
    names = ["2", "10", "A", "a", "a02", "a2", "a10", "B", "e\u0301"]
    assert sorted(set(names), key=natural_order) == names


@given(
    st.lists(st.lists(st.sampled_from([*"\0\1 .0019aAbß猫", "0" * 99]), max_size=5).map("".join), min_size=20)
)
def test_natural_order_compares_text_and_numbers_in_turn(names):
    def in_turn(name):
        parts = re.split(r"([0-9]{1,100})", name.casefold())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

    assert sorted(names, key=natural_order) == sorted(names, key=in_turn)


@given(sides, sides, sides, sides)
def test_resize_agrees_with_pillow_to_rounding(height, width, new_height, new_width):
    images = noise(2, height, width, 3)
    expected = Image.fromarray(images[1]).resize((new_width, new_height), Image.Resampling.BILINEAR)
    assert np.abs(resize(images, (new_height, new_width))[1].astype(int) - expected).max() <= 1


@given(sides, sides, st.integers(0, 255))
def test_a_flat_image_stays_flat(old, new, value):
    assert (resize(np.full((1, old, new, 1), value, np.uint8), (new, old)) == value).all()


def test_grey_is_pillows_and_survives_a_trip_through_rgb():
    images = noise(1, 64, 64, 3)
    grey = to_channels(images, 1)
    assert np.array_equal(grey[0, ..., 0], Image.fromarray(images[0]).convert("L"))
    assert np.array_equal(to_channels(to_channels(grey, 3), 1), grey)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.floats(0.01, 0.99), st.integers())
def test_a_split_divides_every_class(labels, fraction, seed):
    labels = np.array(labels)
    kept, held = stratified_split(labels, fraction, seed)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        share = (labels[held] == label).sum()
        assert min(1, count - 1) <= share < count
        assert abs(share - count * fraction) <= 1.001


def test_statistics_match_floating_point_and_never_divide_by_zero():
    images = noise(3000, 16, 16, 3).copy()
    images[..., 2] = 51
    rows = np.arange(0, 3000, 2)
    mean, std = channel_statistics(images, rows)
    assert mean == pytest.approx((images[rows] / 255).mean(axis=(0, 1, 2)))
    assert std == pytest.approx([*(images[rows] / 255).std(axis=(0, 1, 2))[:2], 1])
