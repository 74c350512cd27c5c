"""A damaged file gives a sound dataset or an InputError, and nothing else."""

import gzip
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnistlab.data.download.mirrors import read_mirrors
from mnistlab.errors import InputError
from mnistlab.files import shipped
from tests.data import samples

TINY = {split: (x[:4, 12:16, 12:16].copy(), y[:4]) for split, (x, y) in samples.digits(2, 2).items()}
TOKENS = [*(bytes([byte]) for byte in b"\0\xff\n,;:\"'[]{}&*$#- 09"), b"null", b"nan", b"1e99", b"\r"]
edits = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 6), st.sampled_from(TOKENS) | st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)


def edited(data, edits):
    for place, length, new in edits:
        start = place % len(data)
        data = data[:start] + new + data[start + (length or len(new)) :]
    return data


def plain_idx(folder):
    for name, data in samples.idx_files(TINY).items():
        (folder / name).write_bytes(gzip.decompress(data))
    return folder


def cifar(folder):
    batch = bytes(3073) + bytes([1] * 3073)
    members = {"data_batch_1.bin": batch, "test_batch.bin": batch, "batches.meta.txt": b"a b"}
    (folder / "a.tar").write_bytes(gzip.decompress(samples.tar_bytes(members)))
    return folder / "a.tar"


TARGETS = {
    "a.npz": lambda folder: samples.write_npz(folder / "a.npz", TINY),
    "a.tar": cifar,
    "train-images-idx3-ubyte.gz": plain_idx,
    "train-labels-idx1-ubyte.gz": lambda folder: samples.write_idx(folder, TINY),
    "tables/digits_train.csv": lambda folder: samples.write_csv(folder / "tables", TINY),
    "labels.csv": lambda folder: samples.write_listed(folder, TINY),
    "labels.jsonl": lambda folder: samples.write_listed(folder, TINY, "labels.jsonl"),
    "data/train-00000-of-00001.parquet": lambda folder: samples.write_parquet(folder, TINY),
    "train/0/0.png": lambda folder: samples.write_folder(folder, TINY),
    "dsdl/defs/digits.yaml": lambda folder: samples.write_dsdl(folder, TINY),
    "dsdl/set-train/train.yaml": lambda folder: samples.write_dsdl(folder, TINY),
    "dsdl/set-train/train_samples.json": lambda folder: samples.write_dsdl(folder, TINY),
}


@pytest.mark.parametrize("name", TARGETS)
def test_readers_survive_damage(tmp_path, load, name):
    source = TARGETS[name](tmp_path)
    original = (tmp_path / name).read_bytes()
    assert len(load(source).train) > 1

    @given(edits)
    def survives(edits):
        (tmp_path / name).write_bytes(edited(original, edits))
        with suppress(InputError):
            dataset = load(source, reread=True)
            for split in dataset.splits.values():
                assert len(split.images) == len(split.labels)
                assert 0 <= split.labels.min() <= split.labels.max() < len(dataset.classes)

    survives()


@given(edits)
def test_the_mirrors_file_survives_damage(tmp_path, edits):
    (tmp_path / "m.txt").write_bytes(edited(shipped("data_mirrors.txt").read_bytes(), edits))
    with suppress(InputError):
        assert all(str(mirror).endswith(f"({mirror.format})") for mirror in read_mirrors(tmp_path / "m.txt"))
