import csv
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

import mnistlab
from mnistlab.data.images.drawings import Style
from mnistlab.errors import InputError
from tests.data import samples


def save(images, folder="images"):
    Path(folder).mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image[..., 0]).save(f"{folder}/{number}.png")
    return folder


def answers(result):
    return np.array([int(each.classes[0]) for each in result.predictions])


def photographed(digit, random, thin, table):
    """Off centre, on grainy paper in uneven light, with specks."""
    side = random.integers(120, 220)
    ink = np.asarray(Image.fromarray(digit[..., 0]).resize((side, side), Image.Resampling.BICUBIC)) / 255
    top, left = random.integers(30, 300 - side), random.integers(30, 400 - side)
    page = np.pad(ink > 0.6 if thin else ink, [(top, 300 - side - top), (left, 400 - side - left)])
    photo = random.uniform(170, 250) * np.linspace(0.7, 1, 400) * (1 - (0.4 if thin else 0.8) * page)
    photo[random.integers(0, 300, 3), random.integers(0, 400, 3)] = 30
    if table:
        photo[:, :25] = photo[:20] = 40
    return (photo + random.normal(0, 3, photo.shape)).clip(0, 255).astype(np.uint8)[..., None]


def test_a_folder_gets_the_models_answers_in_order_and_nothing_is_redrawn(cli, digits):
    images = np.concatenate([digits.images] * 4)[:1400]  # more batches than the queue holds
    result = mnistlab.predict(digits.file, save(images))
    with mnistlab.Runner(digits.file) as runner:
        assert answers(result).tolist() == runner.run(images).argmax(1).tolist()
    assert not any(each.redrawn for each in result.predictions)


@pytest.mark.parametrize(("thin", "table"), [(False, False), (True, False), (False, True)])
def test_photos_of_dark_digits_on_paper_are_read(cli, digits, thin, table):
    random, rows = np.random.default_rng(0), np.linspace(0, len(digits.labels) - 1, 40, dtype=int)
    folder = save([photographed(digit, random, thin, table) for digit in digits.images[rows]])
    result = mnistlab.predict(digits.file, folder)
    assert all(each.redrawn for each in result.predictions)
    assert np.mean(answers(result) == digits.labels[rows]) >= 0.8
    assert (
        np.mean(answers(mnistlab.predict(digits.file, folder, redraw="never")) == digits.labels[rows]) < 0.4
    )


def shaded(page):
    """A hand's shadow, whose corner lies among the marks."""
    rows, columns = np.indices(page.shape[:2])
    return (page * np.where((columns < 250) & (rows > 260 - columns // 2), 0.55, 1)[..., None]).astype(
        np.uint8
    )


def in_a_window(page):
    window = Image.fromarray(page[..., 0])
    pen = ImageDraw.Draw(window)
    pen.rectangle((0, 0, 399, 20), fill=60)
    pen.text((5, 4), "Untitled - Paint", fill=255)
    return np.asarray(window)[..., None]


def hanging_from_a_dark_edge(page):
    page[: np.argmax((page < 110).sum(axis=(1, 2)) > 5) + 3] = 20
    return page


def on_black(page):
    return np.where(page < page.max(axis=0) - 70, 255, 0).astype(np.uint8)


@pytest.mark.parametrize("setting", [shaded, in_a_window, hanging_from_a_dark_edge, on_black])
def test_digits_are_found_in_any_setting(cli, digits, setting):
    random, rows = np.random.default_rng(1), np.linspace(0, len(digits.labels) - 1, 20, dtype=int)
    pages = [setting(photographed(digit, random, thin=False, table=False)) for digit in digits.images[rows]]
    assert np.mean(answers(mnistlab.predict(digits.file, save(pages))) == digits.labels[rows]) >= 0.8


def test_a_style_without_limits_on_the_marks_redraws_only_other_backdrops(digits):
    style = Style.of(digits.images)
    digit = digits.images[0]
    small = np.pad(digit[::2, ::2], [(7, 7), (7, 7), (0, 0)])
    unlike = np.stack([digit // 3, small, np.roll(digit, 4, axis=1)])
    assert style.foreign(unlike).all()
    assert not Style(style.backdrop, style.extent, style.stroke, style.coverage).foreign(unlike).any()


def test_a_folder_that_cannot_be_listed_is_named_and_the_rest_go_on(cli, digits, monkeypatch):
    def refuse(path):  # permissions would not stop root
        raise PermissionError(13, "Permission denied", str(path))

    folder = save(digits.images[:1])
    with monkeypatch.context() as patch:
        patch.setattr("os.scandir", refuse)
        result = mnistlab.predict(digits.file, folder, f"{folder}/0.png")
    assert [(each.path, each.cause) for each in result.failures] == [(folder, "images: Permission denied")]
    assert len(result.predictions) == 1


def test_redraw_always_finds_a_small_light_digit_and_blank_pages_are_left(cli, digits):
    corner = np.pad(digits.images[:20], [(0, 0), (0, 70), (60, 0), (0, 0)])
    result = mnistlab.predict(digits.file, save(corner), redraw="always")
    assert np.mean(answers(result) == digits.labels[:20]) >= 0.8
    blanks = [np.full((*size, 1), level, np.uint8) for size in ((1, 1), (3, 900)) for level in (0, 255)]
    result = mnistlab.predict(digits.file, save(blanks, "blank"), redraw="always")
    assert [each.redrawn for each in result.predictions] == [False] * 4


def test_the_style_comes_from_the_pixels(digits):
    dark, light = Style.of(digits.images), Style.of(255 - digits.images)
    assert (dark.backdrop, light.backdrop, dark.extent) == (0, 255, 20 / 28)
    assert light.foreign(digits.images).all()
    assert not light.foreign(255 - digits.images).any()
    assert not light.foreign(light.redraw(digits.images[0], (28, 28))[None]).any()
    assert Style.of(np.random.default_rng(0).integers(0, 256, (50, 28, 28, 1), np.uint8)) is None
    assert Style.of(digits.images * np.array([1, 0, 0], np.uint8)) is None


def test_bad_images_are_named_and_the_rest_go_on_in_every_format(cli, digits):
    Image.fromarray(digits.images[0, ..., 0]).save("=[b]plain.png")
    Image.fromarray(255 - digits.images[0, ..., 0]).convert("RGB").resize((200, 200)).save("PAPER.JPG")
    Path("broken.png").write_text("no image")
    Path("empty").mkdir()
    words = (
        "predict",
        digits.file,
        "=[b]plain.png",
        "broken.png",
        "PAPER.JPG",
        "absent.png",
        "empty",
        "-k",
        2,
    )
    label = str(digits.labels[0])

    table = cli(*words, status=2)
    assert re.search(rf"=\[b\]plain.png\t{label} \(.*\)\nPAPER.JPG\t{label} \(.*\tredrawn\n$", table.stdout)
    assert "redrew 1 of 2 images" in table.stderr
    assert all(f"{name} cannot be read" in table.stderr for name in ("broken.png", "absent.png", "empty"))

    terminal = cli(*words, status=2, env={"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "COLUMNS": "80"}).stdout
    assert re.search(rf"=\[b\]plain.png  {label} \(.*\nPAPER.JPG      {label} \(.* redrawn", terminal)

    rows = list(csv.DictReader(cli(*words, "--csv", status=2).stdout.splitlines()))
    assert [(row["path"], row["class_1"], row["redrawn"]) for row in rows] == [
        ("'=[b]plain.png", label, "false"),
        ("PAPER.JPG", label, "true"),
    ]
    document = cli.json(*words, status=2)
    assert {each["path"] for each in document["failures"]} == {"broken.png", "absent.png", "empty"}
    shares = [float(rows[0][f"probability_{rank}"]) for rank in (1, 2)]
    assert document["predictions"][0]["probabilities"] == pytest.approx(shares, abs=1e-6)


def test_a_run_is_exported_once_and_then_nothing_heavy_is_imported(cli, digits):
    folder, before = save(digits.images[:3]), sorted(digits.run.rglob("*"))
    first = mnistlab.predict(digits.run, folder)
    assert sorted(digits.run.rglob("*")) == before
    for model in (digits.run, digits.file):
        done = cli("predict", model, folder, "--csv", env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
        assert "onnxruntime" in imported
        assert not imported & {"torch", "numba", "hydra", "mlflow", "onnx"}
        assert [int(row["class_1"]) for row in csv.DictReader(done.stdout.splitlines())] == list(
            answers(first)
        )


def test_files_that_export_did_not_write_are_refused(cli, digits):
    foreign = onnx.load(digits.file)
    foreign.ClearField("metadata_props")
    onnx.save(foreign, "foreign.onnx")
    Path("cut.onnx").write_bytes(digits.file.read_bytes()[:5000])
    causes = {
        "foreign.onnx": "lacks the class names",
        "cut.onnx": "cannot be run",
        "no.onnx": "no model file",
        "photo.JPG": "Name the model first",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            mnistlab.predict(name, "image.png")


def test_tables_and_arrays_are_classified_row_by_row(cli, digits):
    images = digits.images[:12, ..., 0]
    expected = answers(mnistlab.predict(digits.file, save(digits.images[:12]))).tolist()
    rows = [",".join(map(str, image.flat)) for image in images]
    Path("bare.csv").write_text("\n".join(rows))
    Path("cell.csv").write_text(
        "id,pixels\n" + "".join(f"{n},{r.replace(',', ' ')}\n" for n, r in enumerate(rows))
    )
    Path("list.csv").write_text("image\n" + "".join(f"{n}\n" for n in range(12)))
    Path("labelled.csv").write_text(samples.csv_text(images, digits.labels[:12]))
    Path("t10k-images-idx3-ubyte").write_bytes(samples.idx_bytes(images))
    np.savez("a.npz", x_train=images[:2], y_train=[0, 1], x_test=images.reshape(12, -1) / 255)
    np.save("a.npy", images[:, None])
    samples.write_shard(Path("a.parquet"), {"image": [*map(samples.png, images)]})
    files = [
        "bare.csv",
        "cell.csv",
        "list.csv",
        "labelled.csv",
        "t10k-images-idx3-ubyte",
        "a.npz",
        "a.npy",
        "a.parquet",
    ]
    for given in ([file] for file in (*files, images, images.reshape(12, -1))):
        assert answers(mnistlab.predict(digits.file, *given)).tolist() == expected, given
    assert answers(mnistlab.predict(digits.file, *images)).tolist() == expected

    Path("short.csv").write_text("\n".join([*rows, "1,2,3"]))
    done = cli("predict", digits.file, "bare.csv", "short.csv", "--csv", "dataset.encoding=gbk", status=2)
    printed = [(row["path"], int(row["class_1"])) for row in csv.DictReader(done.stdout.splitlines())]
    assert printed == [(f"bare.csv#{n}", label) for n, label in enumerate(expected, 1)]
    assert "short.csv cannot be read: line 13: column 4 is empty" in done.stderr


def test_evaluate_treats_photos_as_predict_does(cli, digits, caplog):
    random, rows = np.random.default_rng(0), np.linspace(0, len(digits.labels) - 1, 20, dtype=int)
    for row in rows:
        photo = photographed(digits.images[row], random, thin=False, table=False)
        samples.write_image(Path(f"photos/{digits.labels[row]}/{row}.png"), photo[..., 0])
    predicted = mnistlab.predict(digits.file, "photos").predictions
    accuracy = np.mean([each.classes[0] == Path(each.path).parent.name for each in predicted])
    with caplog.at_level("INFO", "mnistlab"):
        scores = mnistlab.evaluate(digits.run, dataset="photos", split="all")
    assert (scores.count, scores.accuracy) == (20, accuracy) and accuracy >= 0.8
    assert "redrew 20 of 20 images" in caplog.text
    assert mnistlab.evaluate(digits.run, dataset="photos", split="all", redraw="never").accuracy < 0.4


def test_a_run_on_all_of_its_deep_images_scales_new_ones_by_their_range(cli):
    images, labels = samples.digits()["train"]
    samples.write_npz("deep.npz", {"train": (images * np.uint16(4), labels)})
    run = mnistlab.train("mlp", "deep.npz", "dataset.test=0", "run.track=false")
    assert run.sizes == {"train": 40} and "test_accuracy" not in run.epochs[-1]
    dim = images[0] // 2
    deep = dim * np.uint16(4)
    given = dim, deep, samples.write_image(Path("a.png"), deep)
    first, *others = mnistlab.predict(run.run_dir, *given, redraw="never").predictions
    assert [each.probabilities for each in others] == [pytest.approx(first.probabilities)] * 2
    for name, pixels in (("dim.npz", images // 2), ("dim-deep.npz", images // 2 * np.uint16(4))):
        samples.write_npz(name, {"train": (pixels, labels)})
    losses = {mnistlab.evaluate(dataset=name, redraw="never").loss for name in ("dim.npz", "dim-deep.npz")}
    assert len(losses) == 1
