"""Where the labels of image files come from, and which layouts are refused."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.samples import write_image

NAMES = ["ant", "bee", "sea cow"]
SAMPLES = [(label * 10 + n + 1, NAMES[label], label) for n in range(4) for label in range(3)]


def put(root, *patterns):
    """An image's grey level is its number, and so gives its class away."""
    for pattern in patterns:
        for number, name, label in SAMPLES:
            path = root / pattern.format(n=number, name=name, label=label, half=number % 2)
            write_image(path, np.full((2, 2), number, np.uint8))
    return root


def table(path, header, row):
    rows = [row.format(n=n, name=name, label=label, half=n % 2, tab="\t") for n, name, label in SAMPLES]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")


def sizes(dataset, names=NAMES):
    """Of each split, once every image is found to have its own class."""
    assert list(dataset.classes) == list(names)
    for split in dataset.splits.values():
        assert split.labels.tolist() == (split.images[:, 0, 0, 0] // 10).tolist()
    return [len(split) for split in dataset.splits.values()]


def notes(dataset):
    return [note.shown() for note in dataset.notes]


TABLES = {
    "paths": ("images/{n}.png", "metadata.csv", "file_name,label", "images/{n}.png,{name}"),
    "ids in shards": (
        "scans_part_{half}/ISIC_{n}.jpg.png",
        "a.csv",
        "age;Class;id",
        "7;{name};ISIC_{n}.jpg.png",
    ),
    "bare numbers": ("Data/{n:05}.PNG", "meta/truth.tsv", "\tid\tbreed", "{label}{tab}{n}{tab}{name}"),
    "any two columns": ("{n}.png", "a.csv", "Bild,Art", "{n}.png,{name}"),
    "a title": ("{n}.png", "a.csv", "Image labels, 2024\n\n,,\nimage,label,notes", "{n}.png,{name},"),
    "no header": ("img/{n}.png", "list.txt", "", "{n}.png{tab}{name}{tab}0{tab}0{tab}63{tab}63"),
    "another's paths": ("site{half}/{n}.png", "a.csv", "path,target", "C:\\data\\SITE{half}\\{n}.JPG,{name}"),
    "names that repeat": ("part_{n}/a.png", "a.csv", "path,label", "./part_{n}/a.png,{name}"),
    "json lines": (
        "train/{n}.png",
        "train/metadata.jsonl",
        "",
        '{{"file_name": "{n}.png", "label": "{name}"}}',
    ),
    "names and numbers": ("{n}.png", "a.csv", "id,class_id,class_name", "{n},{label},{name}"),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_beside_the_images_gives_their_labels(tmp_path, load, kind):
    pattern, name, header, row = TABLES[kind]
    table(put(tmp_path, pattern) / name, header, row)
    keys = {"label_column": "BREED"} if "breed" in header else {}
    assert sizes(load(tmp_path, test=0, **keys)) == [12]


def test_tables_of_other_shapes(tmp_path, load):
    put(tmp_path, "{n}.png")
    marks = "".join(
        f"{n},{','.join('1.0' if other == name else '0.0' for other in NAMES)}\n" for n, name, _ in SAMPLES
    )
    (tmp_path / "a.csv").write_text(f"image,{','.join(NAMES)}\n{marks}")
    (tmp_path / "a.json").write_text(json.dumps({f"{n}.png": name for n, name, _ in SAMPLES}))
    table(tmp_path / "a.txt", "", "{n}.png {label}")
    assert sizes(load(tmp_path / "a.csv")) == sizes(load(tmp_path / "a.json")) == [9, 3]
    assert sizes(load(tmp_path / "a.txt"), "012") == [9, 3]


@given(
    st.permutations(SAMPLES),
    st.sampled_from(",;\t|"),
    st.sampled_from(["{}", "{}.png", "IMAGES/{}.PNG"]),
    st.booleans(),
)
def test_a_table_in_any_order_is_the_same_dataset_as_class_folders(tmp_path, load, rows, mark, cell, header):
    if not (tmp_path / "folders").exists():
        put(tmp_path, "folders/{name}/{n}.png", "listed/images/{n}.png")
    lines = [f"id{mark}label"] * header + [f"{cell.format(n)}{mark}{name}" for n, name, _ in rows]
    (tmp_path / "listed/a.csv").write_text("\r\n".join(lines))
    assert load(tmp_path / "listed", reread=True).digest == load(tmp_path / "folders").digest


def test_columns_that_are_not_plain_are_listed_and_can_be_named(tmp_path, load, refusal):
    table(put(tmp_path, "part_{half}/{n}.png") / "a.csv", "image_id,age,dx", "{n},4{half},{name}")
    assert "its columns are: image_id, age, dx" in refusal(tmp_path)
    assert "no labels in a column 'diagnosis'" in refusal(tmp_path, label_column="diagnosis")
    assert sizes(load(tmp_path, label_column="dx")) == sizes(
        load(tmp_path, label_column="3", image_column="1")
    )


def test_numbered_folders_may_be_shards_and_copies_are_one_file(tmp_path, load, refusal):
    table(
        put(tmp_path, "00{half}/{n}.png", "00{half}/copy/{n}.png") / "a.csv",
        "id,age,grade",
        "{n},{n},{label}",
    )
    assert "its columns are: id, age, grade" in refusal(tmp_path)
    assert sizes(load(tmp_path, label_column="grade"), "012") == [9, 3]


def test_rows_without_a_file_and_files_without_a_row_are_listed(tmp_path, load):
    root = put(tmp_path / "set", "images/{n}.png")
    for path in (root / "images/stray.png", tmp_path / "secret.png"):
        write_image(path, np.zeros((2, 2), np.uint8))
    table(root / "a.csv", f"file,label\n../secret.png,ant\n{tmp_path}/secret.png,ant", "{n}.png,{name}")
    dataset = load(root, test=0)
    assert sizes(dataset) == [12]
    _, rows, files = notes(dataset)
    assert rows.startswith("left out 2 rows with no file: ../secret.png (a.csv:2), ")
    assert files.replace("\\", "/") == "left out 1 image with no label: images/stray.png"


def test_an_edited_table_is_read_again(tmp_path, load):
    table(put(tmp_path, "{n}.png") / "a.csv", "file,label", "{n}.png,{name}")
    assert load(tmp_path).classes == tuple(NAMES)
    table(tmp_path / "a.csv", "file,label", "{n}.png,{label}")
    assert load(tmp_path).classes == tuple("012")


def test_a_contest_whose_ids_start_again_in_each_split(tmp_path, load):
    put(tmp_path, "train_images/{n}.png", "test_images/{n}.png", "icons/i{n}.png")
    table(tmp_path / "icons.csv", "path,label", "icons/i{n}.png,ant")
    table(tmp_path / "trainLabels.csv", "id,age,label", "{n},{half},{name}")
    table(tmp_path / "test.csv", "id,age", "{n},{half}")
    table(tmp_path / "sampleSubmission.csv", "id,label", "{n},ant")
    dataset = load(tmp_path)
    assert sizes(dataset) == [9, 3]
    assert notes(dataset) == [
        "labels from trainLabels.csv",
        "left out 12 images with no label: test_images/",
        "left out 12 images with no label: icons/",
    ]


def test_splits_come_from_a_column_or_from_lists(tmp_path, load):
    put(tmp_path, "column/{n}.png", "lists/images/{name}/{n}.png")
    rows = [f"{n}.png,{name},{['Train', 'train', 'val', 'TEST'][n % 10 - 1]}" for n, name, _ in SAMPLES]
    (tmp_path / "column/a.csv").write_text("\n".join(["file,label,data set", *rows, "Total,12"]))
    (tmp_path / "lists/test.txt").write_text("ant/1\nbee/11\nsea cow/21\n")
    assert sizes(load(tmp_path / "column")) == [6, 3, 3]
    assert sizes(load(tmp_path / "lists")) == [9, 3]


def test_each_split_may_be_labelled_in_its_own_way(tmp_path, load):
    put(tmp_path, "train/{name}/images/{n}.png", "val/images/val_{n}.png", "test/images/test_{n}.png")
    table(tmp_path / "val/val_annotations.txt", "", "val_{n}.png{tab}{name}{tab}0{tab}1{tab}2{tab}3")
    (tmp_path / "train/ant/boxes.txt").write_text("".join(f"{n}.png\t0\t{n}\t9\t9\n" for n in range(1, 5)))
    assert sizes(load(tmp_path)) == [12, 12]


@pytest.mark.parametrize(
    ("header", "row"),
    [("file,label", "{n}.png,{label}"), ("file,width", "{n}.png,6{half}"), ("epoch,loss", "{n},0.{half}")],
)
def test_a_table_that_is_a_note_on_class_folders_changes_nothing(tmp_path, load, header, row):
    table(put(tmp_path, "{name}/{n}.png") / "a.csv", header, row)
    (tmp_path / "classes.txt").write_text("1 x\n2 y\n3 z")
    (tmp_path / "notes.txt").write_bytes("猫".encode("gbk"))
    assert sizes(load(tmp_path)) == [9, 3]


def test_a_table_that_contradicts_class_folders_is_a_question(tmp_path, load, refusal):
    table(put(tmp_path, "{name}/{n}.png") / "a.csv", "file,light", "{n}.png,lamp {half}")
    assert "dataset.labels=folders" in refusal(tmp_path)
    assert sizes(load(tmp_path, labels="folders")) == [9, 3]
    assert load(tmp_path, label_column="light").classes == ("lamp 0", "lamp 1")


@pytest.mark.parametrize(
    ("pattern", "row", "cause"),
    [
        ("{n}.png", "{n}.png,{name}\n{n}.png,wasp", "has the label 'wasp', and also 'ant'"),
        ("part_{n}/a.png", "a.png,{name}", "line 2: 'a.png' could be"),
        ("{n}.png", "{n}.png,", "a.csv has no column of labels"),
        ("{n}.png", "scan {n},{name}", "a.csv lists none of the images"),
        ("{n}.png", "{n}.png,{name},{half}\n{n}.png,{name}", "line 2: 3 columns"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, refusal, pattern, row, cause):
    table(put(tmp_path, pattern) / "a.csv", "file,label", row)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("name", ["{name}.{n}", "{name}_{n}", "{name} ({n})", "{name}{n}", "{n:03}-{name}"])
def test_labels_may_be_in_the_files_names(tmp_path, load, name):
    dataset = load(put(tmp_path, f"Train/{name}.png", "test1/{n}.png"))
    assert sizes(dataset) == [9, 3]
    assert notes(dataset) == ["labels from the files' names", "left out 12 images with no label: test1/"]
    assert sizes(load(put(tmp_path, f"valid/{name}.png"))) == [12, 12]


@pytest.mark.parametrize("aside", ["test", "Test_Images", "test/test", "testset/unknown", "unlabeled"])
@pytest.mark.parametrize("above", ["", "train/"])
def test_unlabelled_images_are_left_out(tmp_path, load, above, aside):
    dataset = load(put(tmp_path, above + "{name}/{n}.png", aside + "/{n}.png"))
    assert sizes(dataset) == [9, 3]
    assert notes(dataset) == [f"left out 12 images with no label: {aside.partition('/')[0]}/"]


@pytest.mark.parametrize(
    "names", [("invalid", "valid"), ("flask", "test tube"), ("bus", "car", "train"), ("c0", "c1")]
)
def test_names_that_only_resemble_a_splits_are_classes(tmp_path, load, names):
    assert load(put(tmp_path, *(name + "/{n}.png" for name in names))).classes == names


def test_a_class_may_have_subfolders(tmp_path, load):
    assert sizes(load(put(tmp_path, "{name}/subject {n}/1.png"))) == [9, 3]


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["train/{name}/{n}.png", "val/{label}/{n}.png"], "train: ant, bee, sea cow\n  validation: 0, 1, 2"),
        (["Animals/raw/{name}/{n}.png", "shots/{label}.png"], "Animals/raw, give that path"),
        (["v2/train/{name}/{n}.png", "v2/test/{name}/{n}.png", "logo/{label}.png"], "v2, give that path"),
        (["Dataset/{name}/{n}.png", "banner.png"], "Dataset, give that path"),
        (["colour/{name}/{n}.png", "grey/{name}/{n}.png"], "colour, give that path"),
        (["{name}/train/{n}.png", "{name}/test/{n}.png"], "may not be the classes"),
        (["batch{half}/{n}.png"], "do not look like classes: batch0, batch1"),
        (["images/{n}.png", "masks/{n}.png"], "do not look like classes: images"),
        (["cats/{n}.png", "test/{n}.png"], "do not look like classes: test"),
        (["IMG_{n}.png", "DSC_{n}.png"], "in no class folder"),
        (["train/{n}.png", "test/{n}.png"], "in no class folder"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, refusal, patterns, cause):
    assert cause in refusal(put(tmp_path, *patterns)).replace("\\", "/")


def test_a_user_may_insist_on_the_folders(tmp_path, load):
    assert load(put(tmp_path, "batch{half}/{n}.png"), labels="folders").classes == ("batch0", "batch1")


@pytest.mark.parametrize(
    ("images", "others", "found"),
    [
        ([], ["train_32x32.mat", "test_32x32.mat"], "2 .mat (MATLAB)"),
        (["jpg/image_{n}.png"], ["imagelabels.mat"], "1 .mat (MATLAB)"),
        (["JPEGImages/{n}.png"], [f"Annotations/{n}.xml" for n, _, _ in SAMPLES], "Pascal VOC detection set"),
        (["images/train/{n}.png"], [f"labels/train/{n}.txt" for n, _, _ in SAMPLES], "YOLO detection set"),
        (["train2017/{n}.png"], ["instances.json"], "COCO detection set"),
    ],
)
def test_what_mnistlab_does_not_read_is_named(tmp_path, refusal, images, others, found):
    for name in others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        coco = json.dumps({"images": [{"file_name": "1.png"}], "annotations": []})
        (tmp_path / name).write_text(coco if name.endswith(".json") else "1 0.5 0.5 0.2 0.2")
    assert found in refusal(put(tmp_path, *images))
