"""Pixels that are deeper than bytes."""

import struct
import zlib

import numpy as np
import pytest

from mnistlab.data.images.decode import decode_image
from tests.data import samples

DIGITS = samples.digits(2, 1)


def deepened(scale, offset=0):
    return {split: (x.astype(np.uint16) * scale + offset, y) for split, (x, y) in DIGITS.items()}


@pytest.mark.parametrize(
    "write",
    [
        lambda p, s: samples.write_npz(p.with_suffix(".npz"), s),
        samples.write_folder,
        samples.write_csv,
        samples.write_parquet,
    ],
)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (4, 0), (16, 30_000)])
def test_every_format_is_scaled_by_the_training_range(tmp_path, load, write, scale, offset):
    dataset = load(write(tmp_path / "set", deepened(scale, offset)))
    assert dataset.digest == load(samples.write_npz(tmp_path / "bytes.npz", DIGITS)).digest
    assert scale == 1 or dataset.pixel_range == (offset, offset + 255 * scale)


def test_the_test_split_does_not_move_the_range_and_a_user_may(tmp_path, load):
    folder = samples.write_folder(tmp_path, deepened(4) | {"test": deepened(8)["test"]})
    expected = np.minimum(DIGITS["test"][0].astype(int) * 2, 255)
    assert np.array_equal(load(folder).test.images[..., 0], expected)
    assert np.array_equal(load(folder, pixel_range=(0, 2040)).test.images[..., 0], DIGITS["test"][0])


def test_sixteen_bit_colour_keeps_its_low_bytes(tmp_path):
    colour = np.random.default_rng(0).integers(0, 256, (4, 6, 3))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in colour * 4)
    parts = [b"IHDR" + struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    chunks = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert np.array_equal(decode_image(path, (0, 1020)), colour)
    assert np.array_equal(decode_image(path), colour * 4 >> 8)
