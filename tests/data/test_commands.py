"""`mnistlab data`, and training on each format, through the real command."""

import csv
import json
import os
import sys

import pytest
from PIL import Image

import mnistlab
from tests.data import samples

DIGITS = samples.digits()


@pytest.mark.parametrize(
    "write",
    [
        samples.write_idx,
        samples.write_folder,
        samples.write_csv,
        samples.write_dsdl,
        samples.write_listed,
        samples.write_parquet,
    ],
)
def test_every_format_gives_one_digest(tmp_path, load, write):
    assert (
        load(write(tmp_path / "set", DIGITS)).digest
        == load(samples.write_npz(tmp_path / "a.npz", DIGITS)).digest
    )


def test_check_describes_finds_leaks_and_draws(cli, tmp_path):
    folder = samples.write_folder(tmp_path / "set", DIGITS)
    samples.write_image(folder / "test/3/copy.png", DIGITS["train"][0][12])
    report = cli.json("data", "check", "set", "--size", "20x30", "--channels", "3")
    assert (report["splits"], report["size"], report["channels"]) == ({"train": 40, "test": 21}, [20, 30], 3)
    assert report["class_counts"]["test"] == [2, 2, 2, 3, 2, 2, 2, 2, 2, 2]
    files = {"file": str(folder / "test/3/copy.png"), "train_file": str(folder / "train/3/12.png")}
    assert report["also_in_train"]["test"] == {
        "count": 1,
        "examples": [{"row": 8, "train_row": 12, "class": "3", **files}],
    }
    with Image.open(tmp_path / "set-contact-sheet.png") as sheet:
        assert sheet.height > 10 * 40


def test_class_names_stay_text(cli, tmp_path):
    names = ["[bold]a[/]", "$\\b$", "猫", "\x1b[2J"]
    (tmp_path / "a.csv").write_bytes(samples.csv_text(DIGITS["train"][0][:8], names * 2).encode())
    done = cli("data", "check", "a.csv")
    assert all(name in done.stdout for name in names[:3])
    assert "\x1b" not in done.stdout
    assert "Warning" not in done.stderr
    assert "findfont" not in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep file names as text")
def test_names_that_are_not_text_can_be_checked_and_trained_on(cli, tmp_path):
    folder = samples.write_folder(tmp_path / os.fsdecode(b"caf\xe9"), DIGITS)
    for split in ("train", "test"):
        for label, name in enumerate([b"\xc3\xa8\xb9", b"\xc3\xa8\xba"]):
            (folder / split / str(label)).rename(folder / split / os.fsdecode(name))
    samples.write_image(folder / "test/3/copy.png", DIGITS["train"][0][12])
    shown = cli("data", "check", folder).stdout
    assert (
        "caf?/test/3/copy.png is caf?/train/3/12.png" in shown and "è\\udcb9" in shown and "è\\udcba" in shown
    )
    run = mnistlab.train("mlp", folder.rename("set"), "trainer.max_steps=1", "run.track=false")
    assert run.fingerprint


def test_fetch_list_and_clean(cli, own_cache):
    racers = [cli.start("data", "fetch", "mnist-mini", "--json") for _ in range(3)]
    for racer in racers:
        assert json.loads(racer.communicate()[0])["datasets"][0]["splits"] == {"train": 5000, "test": 1000}
    assert [row["name"] for row in cli.json("data", "list")["datasets"] if row["cached"]] == ["mnist-mini"]

    theirs = {own_cache / name for name in ("notes.txt", "mnist.npz", "my.mnistlab")}
    for path in theirs:
        path.touch()
    assert cli.json("data", "clean")["freed_bytes"] > 6000 * 28 * 28
    assert set(own_cache.iterdir()) == theirs


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mnsit"], "Did you mean 'mnist'?"),
        (["mnist-mini", "--size", "big"], "is not a size"),
        (["mnist-mini", "--size", "5000"], "past the limit"),
        (["mnist-mini", "--channels", "2"], "1 for grey or 3 for RGB"),
    ],
)
def test_bad_usage_exits_with_2(cli, arguments, cause):
    assert cause in cli("data", "check", *arguments, status=2).stderr


def test_npz_idx_and_dsdl_train_to_one_fingerprint(cli, tmp_path):
    sources = [
        samples.write_npz(tmp_path / "a.npz", DIGITS),
        samples.write_idx(tmp_path / "idx", DIGITS),
        samples.write_dsdl(tmp_path / "dsdl", DIGITS),
    ]
    runs = [mnistlab.train("mlp", source, "trainer.max_steps=5", "run.track=false") for source in sources]
    assert len({(run.fingerprint, run.dataset_digest) for run in runs}) == 1


def test_train_shows_what_was_read_and_a_grader_sees_the_overlap(cli, tmp_path):
    folder = samples.write_listed(tmp_path / "set", DIGITS | {"test": samples.digits(1)["train"]})
    (folder / "images/train3.png").unlink()
    done = cli("train", "mlp", "set", "trainer.max_steps=1", "run.track=false")
    assert "set: 39 train, 10 test; 28x28 grey; 10 classes: 0, 1, 2, 3," in done.stderr
    assert "left out 1 row with no file: train3.png (labels.csv:5)" in done.stderr
    assert "10 of 10 test images are also in the training split" in done.stdout
    cli("verify-repro", "--run", "runs", "--csv", "grades.csv")
    (row,) = csv.DictReader((tmp_path / "grades.csv").read_text("utf-8-sig").splitlines())
    assert (row["passed"], row["test_images_in_train"]) == ("True", "10") and "10 of 10" in row["notes"]


def test_check_takes_the_keys_that_a_refusal_names(cli, tmp_path):
    table = samples.write_listed(tmp_path / "set", DIGITS) / "labels.csv"
    table.write_text(table.read_text().replace("file,label,split", "file,shown,split,note"))
    assert "dataset.label_column=NAME" in cli("data", "check", "set", status=2).stderr
    assert len(cli.json("data", "check", "set", "dataset.label_column=shown")["classes"]) == 10
