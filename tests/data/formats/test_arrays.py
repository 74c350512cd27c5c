"""npz and IDX files."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest

from tests.data.samples import digits, idx_bytes, idx_files, write_idx, write_npz

DIGITS = digits()


@pytest.fixture
def digest(tmp_path, load):
    return load(write_npz(tmp_path / "plain.npz", DIGITS)).digest


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x[..., None], y[:, None]),
        lambda x, y: (x[:, None], y.astype(float)),
        lambda x, y: (x.reshape(len(x), -1), np.eye(10)[y]),
        lambda x, y: (x / np.float32(255), y.astype(str)),
        lambda x, y: (x.astype(float), y.astype("S")),
        lambda x, y: (x.astype(">i4"), y.astype(">i2")),
        lambda x, y: (x * np.uint16(257), y),
        lambda x, y: (np.asfortranarray(x), y),
    ],
)
def test_any_layout_of_the_arrays_is_the_same_dataset(tmp_path, load, digest, change):
    assert (
        load(write_npz(tmp_path / "a.npz", {split: change(*pair) for split, pair in DIGITS.items()})).digest
        == digest
    )


def test_medmnist_keys_and_channels_first(tmp_path, load):
    images = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), np.uint8)
    roles = {"images": images, "labels": [[0], [1], [3], [1]]}
    np.savez_compressed(
        tmp_path / "a.npz", **{f"{s}_{r}": a for s in ("train", "val", "test") for r, a in roles.items()}
    )
    dataset = load(tmp_path / "a.npz")
    assert np.array_equal(dataset.validation.images, images.transpose(0, 2, 3, 1))
    assert dataset.classes == ("0", "1", "2", "3")


def test_labels_that_are_not_indices_become_sorted_classes(tmp_path, load):
    np.savez(tmp_path / "a.npz", x=DIGITS["train"][0][:6], y=[1, -1, 5000] * 2)
    assert load(tmp_path / "a.npz").classes == ("-1", "1", "5000")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: (x.astype(object), y), "pickled Python objects"),
        (lambda x, y: (x / 128 - 1, y), "pixels from -1 to"),
        (lambda x, y: (x * np.nan, y), "pixels from nan"),
        (lambda x, y: (x[:, 0], y), "not a stack of images"),
        (lambda x, y: (x, y[1:]), "40 train images but 39 labels"),
        (lambda x, y: (x, y / 3), "not classes"),
        (lambda x, y: (x, np.ones((len(y), 14))), "not classes"),
        (lambda x, y: (x[:, 1:], y), "different shapes"),
        (lambda x, y: (x[:0], y[:0]), "from 1 to 20,000,000 images"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, refusal, change, cause):
    assert cause in refusal(write_npz(tmp_path / "a.npz", DIGITS | {"train": change(*DIGITS["train"])}))


def test_unknown_keys_are_listed(tmp_path, refusal):
    np.savez(tmp_path / "a.npz", *DIGITS["train"])
    assert "its keys are: arr_0, arr_1" in refusal(tmp_path / "a.npz")


def test_a_gzip_bomb_is_refused(tmp_path, refusal):
    (tmp_path / "a.npz").write_bytes(gzip.compress(gzip.compress(bytes(1 << 20)) * 10_000))
    assert "past the limit of 200 times its size" in refusal(tmp_path / "a.npz")


def test_false_headers_are_refused_before_reading(tmp_path, refusal):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "u1", "fortran_order": False, "shape": (10**7, 28, 28)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    assert "claims to hold 7,840,000,000" in refusal(tmp_path / "a.npz")

    write_idx(tmp_path, DIGITS)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(struct.pack(">4I", 0x803, 10**7, 28, 28))
    assert "claims to hold 7,840,000,000" in refusal(tmp_path)


@pytest.mark.parametrize(
    "store",
    [
        lambda name, data: (name, gzip.compress(data)),
        lambda name, data: (name, gzip.decompress(data)),
        lambda name, data: (name[:-3].replace("-idx", ".idx"), gzip.decompress(data)),
        lambda name, data: (f"MNIST/raw/{name}", data),
        lambda name, data: (f"kmnist-{name.replace('t10k', 'test')}".upper(), data),
    ],
)
def test_idx_files_as_they_are_published(tmp_path, load, digest, store):
    for name, data in (store(*file) for file in idx_files(DIGITS).items()):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(data)
    assert load(tmp_path / "set").digest == digest


def test_idx_trouble_names_the_file(tmp_path, refusal):
    labels = write_idx(tmp_path, DIGITS) / "t10k-labels-idx1-ubyte.gz"
    assert "Give their folder" in refusal(labels)
    for data, cause in [
        (idx_bytes(DIGITS["test"][1])[:-1], "is damaged or cut short"),
        (b"<html>", "is an HTML page"),
        (b"version https://git-lfs", "does not start with an IDX header"),
    ]:
        labels.write_bytes(data)
        assert f"{labels} {cause}" in refusal(tmp_path)
    labels.unlink()
    (tmp_path / "train-labels-idx1-ubyte.gz").unlink()
    assert "no file of train labels" in refusal(tmp_path)


def write_emnist(folder, name="emnist-letters"):
    stored = {split: (x.transpose(0, 2, 1), y + 1) for split, (x, y) in DIGITS.items()}
    folder.mkdir(exist_ok=True)
    for file, data in idx_files(stored).items():
        (folder / f"{name}-{file}").write_bytes(data)
    return folder


def test_emnist_comes_out_upright_and_without_an_empty_class(tmp_path, load, refusal, digest):
    dataset = load(folder := write_emnist(tmp_path / "set"))
    assert (dataset.digest, dataset.classes[0], len(dataset.classes)) == (digest, "1", 10)
    assert np.array_equal(
        load(folder, transposed=False).test.images[..., 0].transpose(0, 2, 1), DIGITS["test"][0]
    )
    assert load(write_emnist(tmp_path / "renamed", "letters"), transposed=True).digest == digest
    write_emnist(folder, "emnist-digits")
    assert "several IDX datasets" in refusal(folder)
    assert load(folder / "emnist-digits-train-images-idx3-ubyte.gz").digest == digest


def test_the_order_of_flat_colour_rows_is_measured_or_asked_for(tmp_path, load, refusal):
    grey, labels = DIGITS["train"]
    colour = np.stack([grey, 255 - grey, grey // 2], axis=-1)
    noise = np.random.default_rng(0).integers(0, 256, colour.shape, np.uint8)
    for order, axes in (("first", (0, 3, 1, 2)), ("last", (0, 1, 2, 3))):
        np.savez(tmp_path / "a.npz", x=colour.transpose(axes).reshape(len(grey), -1), y=labels)
        assert np.array_equal(load(tmp_path / "a.npz", test=0).train.images, colour)
        np.savez(tmp_path / "a.npz", x=noise.transpose(axes).reshape(len(grey), -1), y=labels)
        assert "dataset.channel_order=first" in refusal(tmp_path / "a.npz")
        assert np.array_equal(load(tmp_path / "a.npz", test=0, channel_order=order).train.images, noise)


@pytest.mark.parametrize("hidden", [{}, {"y_test": [-1] * 20}])
def test_an_unlabelled_split_is_left_out(tmp_path, load, hidden):
    (images, labels), (unseen, _) = DIGITS.values()
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=unseen, **hidden)
    dataset = load(tmp_path / "a.npz")
    assert (len(dataset.train) + len(dataset.test), len(dataset.classes)) == (40, 10)
    assert [note.shown() for note in dataset.notes] == ["left out 20 images with no label: a.npz[x_test]"]


def test_a_folder_of_npy_files(tmp_path, load, digest):
    for split, pair in DIGITS.items():
        for axis, array in zip("Xy", pair, strict=True):
            np.save(tmp_path / f"{axis}_{split}.npy", array)
    assert load(tmp_path).digest == digest


def test_all_labelled_images_can_be_trained_on(tmp_path, load, refusal):
    dataset = load(path := write_npz(tmp_path / "a.npz", DIGITS), test=0)
    assert (len(dataset.train), dataset.test) == (60, None)
    assert "a split of its own" in refusal(path, test=0.5)
    assert len(load(write_npz(tmp_path / "b.npz", {"train": DIGITS["train"]}), test=0.5).test) == 20
