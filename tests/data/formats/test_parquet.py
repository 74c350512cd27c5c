import numpy as np
import pytest

from tests.data.samples import digits, png, write_image, write_shard

IMAGES, LABELS = (array[:12] for array in digits()["train"])
FILES = [{"bytes": png(image), "path": None} for image in IMAGES]
NAMES = ["zero", "one", "two"]


def test_a_hub_dataset_keeps_its_class_names_and_the_order_of_its_shards(tmp_path, load):
    for name, rows in {"train-9": slice(6), "train-10": slice(6, 12), "validation-0": slice(3, 6)}.items():
        write_shard(
            tmp_path / f"data/{name}.parquet", {"img": FILES[rows], "kind": LABELS[rows]}, {"kind": NAMES}
        )
    for name in ("test-0", "extra-0"):
        write_shard(tmp_path / f"data/{name}.parquet", {"img": FILES, "kind": [-1] * 12}, {"kind": NAMES})
    write_image(tmp_path / "banner.png", IMAGES[0])
    dataset = load(tmp_path)
    assert dataset.classes == tuple(NAMES) and np.array_equal(dataset.train.images[..., 0], IMAGES)
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == (LABELS.tolist(), [0, 1, 1])
    assert [note.items for note in dataset.notes] == [["test-0.parquet"], ["extra-0.parquet"]]


@pytest.mark.parametrize(
    "columns",
    [
        {"jpg": [file["bytes"] for file in FILES], "id": range(12), "Label": LABELS.astype(str)},
        {"image": IMAGES.tolist(), "digit": LABELS.astype(float)},
        {"pixels": (IMAGES.reshape(12, -1) / 255).tolist(), "what": LABELS},
        {"label": LABELS} | {f"p{n}": column for n, column in enumerate(IMAGES.reshape(12, -1).T)},
    ],
)
def test_images_may_be_files_or_numbers(tmp_path, load, columns):
    dataset = load(write_shard(tmp_path / "a.parquet", columns), test=0)
    assert np.array_equal(dataset.train.images[..., 0], IMAGES)
    assert dataset.train.labels.tolist() == LABELS.tolist()


def test_a_column_may_give_the_splits_and_rows_may_lack_labels(tmp_path, load):
    columns = {"image": FILES, "label": [None, *LABELS[1:]], "split": ["train", "train", "test"] * 4}
    dataset = load(write_shard(tmp_path / "a.parquet", columns))
    assert np.array_equal(dataset.test.images[..., 0], IMAGES[2::3]) and len(dataset.train) == 7
    assert dataset.notes[0].shown() == "left out 1 row with no label: a.parquet#1"


def test_one_of_two_columns_of_labels_must_be_named(tmp_path, load, refusal):
    columns = {"img": FILES, "fine_label": LABELS, "coarse_label": LABELS // 2}
    path = write_shard(
        tmp_path / "a.parquet", columns, {"fine_label": NAMES, "coarse_label": ["few", "many"]}
    )
    assert "its columns are: img, fine_label, coarse_label" in refusal(path)
    assert load(path, label_column="coarse_label").classes == ("few", "many")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"image": FILES}, "no column with one label a row"),
        ({"text": ["a"] * 12, "label": LABELS}, "dataset.image_column"),
        ({"image": [{"bytes": None, "path": "/a.png"}] * 12, "label": LABELS}, "row 1: the image is missing"),
        ({"image": [*FILES[1:], {"bytes": b"junk"}], "label": LABELS}, "a.parquet#12: it is not in a format"),
        ({"image": FILES, "label": LABELS + 1}, "row 9: the label 3 is not a class"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, refusal, columns, cause):
    assert cause in refusal(write_shard(tmp_path / "a.parquet", columns, {"label": NAMES}))


def test_several_configurations_and_pointers_are_named(tmp_path, refusal):
    for name in ("small/train/0000.parquet", "large/train/0000.parquet"):
        write_shard(tmp_path / name, {"image": FILES, "label": LABELS})
    assert f"several Parquet datasets: {tmp_path / 'large'}, " in refusal(tmp_path)
    (tmp_path / "small/train/0000.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(tmp_path / "small")
