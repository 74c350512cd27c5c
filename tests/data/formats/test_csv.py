import numpy as np
import pytest

from mnistlab.data.text import read_text
from tests.data.samples import csv_text

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 4, 4), np.uint8)
LABELS = np.arange(12) % 3
TEXT = csv_text(IMAGES, LABELS)
HEADER, *ROWS = TEXT.splitlines()


def each_line(change):
    return "\n".join(",".join(change(line.split(","), row)) for row, line in enumerate([HEADER, *ROWS]))


VARIANTS = {
    "no header": "\n".join(ROWS),
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "spaces": TEXT.replace(",", "  "),
    "padded": TEXT.replace(",", " , "),
    "byte-order mark": "\ufeff" + TEXT.upper().replace("\n", "\r\n"),
    "title and empty rows": "Digits, 2020\n\n" + TEXT.replace("\n", ",,\n,,,\n"),
    "quoted": each_line(lambda cells, row: [f'"{cell}"' for cell in cells]),
    "label last": each_line(lambda cells, row: [*cells[1:], cells[0]]),
    "columns reversed": each_line(lambda cells, row: cells[::-1]),
    "pandas index": each_line(lambda cells, row: [str(row) if row else "", *cells]),
    "notes column": each_line(lambda cells, row: [*cells, "" if row else "notes"]),
    "numbered header": TEXT.replace("pixel", ""),
    "grid header": "\n".join(["label," + ",".join(f"{y}x{x}" for y in "1234" for x in "1234"), *ROWS]),
    "another name": TEXT.replace("label", "Emotion"),
    "one cell": each_line(lambda cells, row: [cells[0], " ".join(cells[1:]) if row else "pixels"]),
    "one list": each_line(lambda cells, row: [f'"[{", ".join(cells[1:])}]"' if row else "image", cells[0]]),
    "numpy.savetxt": "\n".join(",".join(f"{float(cell):e}" for cell in row.split(",")) for row in ROWS),
    "decimal commas": csv_text(IMAGES / 255, LABELS).replace(",", ";").replace(".", ","),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it(tmp_path, load, variant):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS)
    (tmp_path / "a.CSV").write_bytes(VARIANTS[variant].encode())
    assert load(tmp_path / "a.CSV").digest == load(tmp_path / "a.npz").digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_labels_may_be_names(tmp_path, load, encoding):
    (tmp_path / "a.csv").write_bytes(csv_text(IMAGES, ["thé", "café"] * 6).encode(encoding))
    assert load(tmp_path / "a.csv").classes == ("café", "thé")


@pytest.mark.parametrize(
    ("names", "warned"), [(("cat", "CAT"), True), (("cat", "cat."), True), (("a", "A"), False)]
)
def test_labels_that_look_alike_are_pointed_out(tmp_path, load, caplog, names, warned):
    (tmp_path / "a.csv").write_text("label,a,b,c,d\n" + "".join(f"{name},1,2,3,4\n" for name in names * 8))
    assert set(load(tmp_path / "a.csv").classes) == set(names)
    assert ("count as two classes" in caplog.text) == warned


@pytest.mark.parametrize(("encoding", "names"), [("cp1252", ["café", "thé"]), ("gbk", ["狗", "猫"])])
def test_another_encoding_is_asked_for(tmp_path, load, refusal, encoding, names):
    (path := tmp_path / "a.csv").write_bytes(csv_text(IMAGES, names * 6).encode(encoding))
    assert "dataset.encoding" in refusal(path)
    assert list(load(path, encoding=encoding).classes) == names
    assert "is not klingon text" in refusal(path, encoding="klingon")


def test_a_column_may_give_the_splits(tmp_path, load):
    uses = ["Usage", *["Training"] * 6, *["PublicTest"] * 2, *["PrivateTest"] * 4]
    (tmp_path / "a.csv").write_text(each_line(lambda cells, row: [*cells, uses[row]]))
    images = [split.images[..., 0] for split in load(tmp_path / "a.csv").splits.values()]
    assert [*map(len, images)] == [6, 2, 4] and np.array_equal(np.concatenate(images), IMAGES)


def test_what_has_no_label_is_left_out_and_listed(tmp_path, load):
    (tmp_path / "train.csv").write_text(TEXT + f"NaN{ROWS[0][1:]}\n{ROWS[0][1:]}")
    (tmp_path / "test.csv").write_text(each_line(lambda cells, row: cells[1:]))
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0")
    dataset = load(tmp_path, test=0)
    assert np.array_equal(dataset.train.images[..., 0], IMAGES) and dataset.classes == ("0", "1", "2")
    assert [note.shown() for note in dataset.notes] == [
        "left out 12 images with no label: test.csv",
        "left out 2 rows with no label: train.csv:14, train.csv:15",
    ]


@pytest.mark.parametrize("name", ["€", "№"])
def test_sound_utf8_is_never_taken_for_another_encoding(tmp_path, name):
    (tmp_path / "a.csv").write_bytes((text := f"label,a,b\n{name},1,2\n").encode())
    assert read_text(tmp_path / "a.csv", 100) == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (HEADER, "a header but no rows"),
        (TEXT + "1,2,3", "line 14: column 4 is empty"),
        (TEXT + ROWS[0] + ",7", "line 14: 18 columns"),
        (TEXT + ROWS[0] + "x", "line 14: column 17 holds"),
        (TEXT + "Total" + ROWS[0][1:], "line 14: the label 'Total' is not a class"),
        ("label,pixels\n1,1 2 3 4\n2,1 2 3", "line 3: 3 pixels, where the first row has 4"),
        ("label,pixels,use\n" + "1,1 2 3 4,train\n" * 3 + "2,1 2 3 4,spare", "line 5: the split 'spare'"),
        ("age,sex,pixels\n" + "1,2,1 2 3 4\n2,1,1 2 3 4\n" * 2, "its columns are: age, sex"),
        ("1,2,3\n" + "\n".join(ROWS), "2 pixel columns"),
        (each_line(lambda cells, row: cells[1:]), "no column named 'label'"),
        (each_line(lambda cells, row: cells[:-1]), "15 pixel columns"),
        (VARIANTS["label last"].partition("\n")[2], "its last column looks more like labels"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_unclear_table_is_refused_with_its_cause(tmp_path, refusal, text, cause):
    (tmp_path / "a.csv").write_text(text)
    assert cause in refusal(tmp_path / "a.csv")


def test_a_table_past_the_limit_is_not_read(tmp_path, refusal):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    assert "limit of 1,024 MiB" in refusal(tmp_path / "a.csv")
