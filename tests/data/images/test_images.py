"""Image files, and folders of them."""

import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from mnistlab.data.images.decode import decode_image, decoded_shape
from mnistlab.errors import InputError
from tests.data.samples import digits, write_folder, write_image

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=-1)


def write_classes(folder, *names, count=2):
    for name in names:
        for number in range(count):
            write_image(folder / name / f"{number}.png", GREY + number)
    return folder


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.BMP", Image.fromarray(COLOUR), COLOUR),
        ("a.webp", Image.fromarray(COLOUR), COLOUR),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("palette.png", Image.fromarray(COLOUR).quantize(method=Image.Quantize.MEDIANCUT), COLOUR),
        ("grey-palette.png", Image.fromarray(GREY).convert("P"), GREY),
        ("1-bit.png", Image.fromarray(GREY > 100), (GREY > 100) * 255),
        ("16-bit.png", Image.fromarray(GREY * np.uint16(257)), GREY),
        ("16-bit.tiff", Image.fromarray(GREY * np.uint16(257)), GREY),
        ("float.tiff", Image.fromarray(GREY / np.float32(255)), GREY),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("black-ink.png", Image.fromarray(np.dstack([0 * GREY, GREY])), 255 - GREY),
        ("white-ink.png", Image.fromarray(np.dstack([0 * COLOUR + 255, GREY])), np.dstack([GREY] * 3)),
    ],
)
def test_every_kind_of_image_gives_its_pixels(tmp_path, name, image, expected):
    assert np.array_equal(
        decode_image(write_image(tmp_path / name, image, lossless=True)), np.atleast_3d(expected)
    )


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
def test_jpeg_files_decode_as_in_pillow(tmp_path, mode, options):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 35, 3), np.uint8)).convert(mode)
    path = write_image(tmp_path / "a.jpg", image, **options)
    with Image.open(path) as expected:
        assert np.array_equal(
            decode_image(path), np.atleast_3d(expected.convert("L" if mode == "L" else "RGB"))
        )


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff", "a.webp"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = decode_image(write_image(tmp_path / f"plain-{name}", COLOUR))
    assert np.array_equal(decode_image(write_image(tmp_path / name, COLOUR, exif=exif)), np.rot90(stored, -1))


@pytest.mark.parametrize("name", ["a.jpg", "a.tiff"])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_the_shape_is_known_before_decoding(tmp_path, name, mode):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = write_image(tmp_path / name, Image.fromarray(COLOUR).convert(mode), exif=exif)
        assert decoded_shape(path) == decode_image(path).shape


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_an_image_bomb_is_refused_from_its_header(tmp_path, side):
    data = write_image(tmp_path / "a.png", GREY).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match="past the limit of 80,000,000 pixels"):
        decode_image(tmp_path / "a.png")


def test_spellings_wrappers_and_clutter_change_nothing(tmp_path, load):
    clean = write_folder(tmp_path / "clean", digits())
    messy = shutil.copytree(clean, tmp_path / "download/archive")
    (messy / "train").rename(messy / "Training")
    (messy / "seg_test").mkdir()
    (messy / "test").rename(messy / "seg_test/seg_test")
    (messy / "Training/0/0.png").rename(messy / "Training/0/0.PNG")
    (messy / "Training/0/1.png").rename(messy / "Training/0/1")
    for name in (
        ".DS_Store",
        "readme.txt",
        "train.csv",
        "train.yaml",
        "Training/0/._0.png",
        "Training/0/Thumbs.db",
    ):
        (messy / name).write_text("clutter")
    write_classes(messy, "__MACOSX/train", "$RECYCLE.BIN", "Training/.ipynb_checkpoints")
    (messy / "Training/empty").mkdir()
    assert load(tmp_path / "download").digest == load(clean).digest


def test_a_flat_folder_splits_the_same_anywhere(tmp_path, load):
    here = write_folder(tmp_path, {"here": digits(train=16)["train"]}) / "here"
    dataset = load(here)
    assert np.bincount(dataset.test.labels).tolist() == [2] * 10
    assert len(dataset.train) == 140
    assert load(shutil.copytree(here, tmp_path / "elsewhere")).digest == dataset.digest


def test_one_class_map_serves_every_split(tmp_path, load):
    write_classes(tmp_path, "train/c10", "train/c2", "train/\u00e9", "val/c10", "test/e\u0301")
    dataset = load(tmp_path)
    assert dataset.classes == ("c2", "c10", "\u00e9")
    assert (dataset.validation.labels.tolist(), dataset.test.labels.tolist()) == ([1, 1], [2, 2])


def test_validation_stands_in_for_a_missing_test_split(tmp_path, load):
    dataset = load(write_classes(tmp_path, "train/a", "train/b", "val/b"))
    assert (len(dataset.train), dataset.validation, dataset.test.labels.tolist()) == (4, None, [1, 1])


def test_train_can_be_a_class(tmp_path, load):
    assert load(write_classes(tmp_path, "bus", "train")).classes == ("bus", "train")


def test_mixed_sizes_and_colours(tmp_path, load):
    write_classes(tmp_path, "a", "b")
    write_image(tmp_path / "a/wide.png", np.tile(COLOUR, (1, 2, 1)))
    assert load(tmp_path).train.images.shape[1:] == (4, 6, 3)
    for side in range(5, 9):
        write_image(tmp_path / f"b/side{side}.png", np.zeros((side, side), np.uint8))
    assert load(tmp_path).train.images.shape[1:] == (64, 64, 3)
    assert load(tmp_path, size=(8, 9), channels=1).train.images.shape[1:] == (8, 9, 1)


def test_one_colour_file_that_the_sample_misses_makes_the_set_rgb(tmp_path, load):
    write_classes(tmp_path, *"abcdefgh", count=16)
    write_image(tmp_path / "h/15.png", COLOUR)
    dataset = load(tmp_path)
    assert dataset.train.images.shape[1:] == (4, 6, 3)
    assert dataset.digest == load(tmp_path, channels=3).digest


def test_unreadable_images_of_every_split_are_listed_and_leave_nothing(tmp_path, refusal, own_cache):
    write_classes(tmp_path, "train/a", "train/b", "test/a")
    for name in ("train/a/0.png", "test/a/1.png"):
        (tmp_path / name).write_bytes(b"")
    assert "2 of 6" in refusal(tmp_path)
    assert all(path.suffix == ".lock" for path in own_cache.iterdir())


def test_every_unreadable_image_is_listed(tmp_path, refusal):
    write_classes(tmp_path, "a", "b")
    whole = write_image(tmp_path / "a/cut.jpg", digits()["train"][0][0]).read_bytes()
    (tmp_path / "a/cut.jpg").write_bytes(whole[:-100])
    (tmp_path / "b/empty.png").touch()
    (tmp_path / "b/phone.HEIC").write_bytes(b"....ftypheic")
    message = refusal(tmp_path)
    for expected in ("3 of 7", "cut.jpg: image file is truncated", "empty.png: it is empty", "phone.HEIC"):
        assert expected in message


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ([], "holds no images"),
        (["."], "in no class folder"),
        (["only"], "at least two classes"),
        (["train/a", "train/b", "test/a", "test"], "in no class folder"),
        (["train/a", "train/b", "extra/a"], "is not a split"),
        (["train/a", "train/b", "test/A"], "differ only in letter case"),
        (["train/a", "training/b"], "both named as the train split"),
        (["test/a", "val/b"], "no training split"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, refusal, folders, cause):
    assert cause in refusal(write_classes(tmp_path, *folders))


def test_workers_end_with_a_killed_parent(tmp_path):
    write_folder(tmp_path / "set", digits(train=60))
    script = (
        "import os; from mnistlab.data import load; from mnistlab.data.images import files;"
        "files.PARALLEL_PIXELS = 0;"
        "load.load_dataset('set', progress=lambda *_: os._exit(7))"
    )
    # The workers inherit the pipes, so this returns only once they are gone.
    assert (
        subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=60
        ).returncode
        == 7
    )


def test_workers_start_from_an_unguarded_threaded_script(tmp_path, load):
    folder = write_folder(tmp_path / "set", digits(train=60))
    (tmp_path / "script.py").write_text(
        "import threading\n"
        "from mnistlab.data import load; from mnistlab.data.images import files\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "files.PARALLEL_PIXELS, files.BATCH_FILES = 0, 9\n"
        "print(load.load_dataset('set').digest)\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.stdout, done.stderr) == (load(folder, reread=True).digest + "\n", "")
