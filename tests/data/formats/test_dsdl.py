import shutil

import pytest

from tests.data.samples import DEFINITIONS, digits, write_dsdl, write_image


@pytest.fixture
def describe(tmp_path):
    """Write a set whose samples have these labels, twice over so that it can be split."""
    write_image(tmp_path / "a.png", digits()["train"][0][0])

    def write(labels=("1", "2"), definitions=DEFINITIONS):
        samples = "".join(f"    - {{picture: a.png, digit: {label}}}\n" for label in labels) * 2
        path = tmp_path / "set.yaml"
        path.write_text(f"{definitions}data:\n  sample-type: Sample[cdom=Digits]\n  samples:\n{samples}")
        return path

    return write


@pytest.mark.parametrize(("label", "index"), [('"3"', 3), ("3", 2), ("Digits::3", 3), ("Digits::10", 9)])
def test_every_label_form(describe, load, label, index):
    assert load(describe(['"0"', label])).train.labels.tolist() == [0, index]


def test_class_names_stay_as_typed(describe, load):
    definitions = DEFINITIONS.replace('"0", "1", "2"', "no, 007, 1.10")
    dataset = load(describe(["no", "007", "1.10"], definitions))
    assert (dataset.classes[:3], dataset.test.labels.tolist()) == (("no", "007", "1.10"), [0, 1, 2])


def test_any_set_or_the_folder_gives_the_whole_dataset(tmp_path, load):
    train = write_dsdl(tmp_path, digits())
    dataset = load(train)
    assert (len(dataset.train), len(dataset.test)) == (40, 20)
    assert load(tmp_path).digest == load(tmp_path / "dsdl/set-test/test.yaml").digest == dataset.digest


def test_images_and_definitions_may_lie_elsewhere(tmp_path, load, refusal, monkeypatch):
    train = write_dsdl(tmp_path / "set", digits())
    digest = load(train).digest
    images = shutil.move(tmp_path / "set/original", tmp_path / "pictures")
    assert "dataset.image_root" in refusal(train)

    (tmp_path / "library/more").mkdir(parents=True)
    shutil.move(tmp_path / "set/dsdl/defs", tmp_path / "library")
    assert "DSDL_LIBRARY_PATH" in refusal(train, image_root=str(images))
    monkeypatch.setenv("DSDL_LIBRARY_PATH", str(tmp_path / "library/more"))
    assert load(train, image_root=str(images)).digest == digest


def test_nested_structs_later_definitions_and_a_folder_of_samples(tmp_path, describe, load):
    (tmp_path / "first.yaml").write_text(DEFINITIONS)
    (tmp_path / "second.yaml").write_text(
        "Digits: {$def: class_domain, classes: [cat, dog]}\n"
        "Media: {$def: struct, $fields: {file: Image, source: Str}}\n"
        "Sample: {$def: struct, $params: [d], $fields: {media: Media, y: 'Label[dom=$d]'}}\n"
    )
    (tmp_path / "lists").mkdir()
    for name, label in (("b.yaml", "cat"), ("a.yaml", "dog")):
        (tmp_path / "lists" / name).write_text(f"samples: [&s {{media: {{file: a.png}}, y: {label}}}, *s]")
    (tmp_path / "set.yaml").write_text(
        "$import: [first, second]\ndata:\n  sample-type: Sample[d=Digits]\n  sample-path: lists\n"
    )
    dataset = load(tmp_path / "set.yaml")
    assert (dataset.classes, dataset.train.labels.tolist()) == (("cat", "dog"), [1, 0])


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("0", "sample 2: the label 0 is outside 1 to 10"),
        ("seven", "unknown class 'seven'"),
        ("Letters::1", "not of the domain Digits"),
        ("[1, 2]", "not one name or one number"),
        ("null", "'digit' is missing"),
        ('!!int ""', "cannot be parsed"),
        ("!!python/object/apply:print [1]", "no custom tags"),
    ],
)
def test_a_bad_label_is_named(describe, refusal, label, cause):
    assert cause in refusal(describe(["1", label]))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (
            "    things: List[etype=Thing[cdom=$cdom]]\nThing: {$def: struct, $fields: {box: BBox}}\n",
            "object detection",
        ),
        ("    mask: LabelMap[dom=$cdom]\n", "semantic segmentation"),
        ("    tags: List[etype=Label[dom=$cdom]]\n", "multi-label classification"),
        ("    next: Sample[cdom=$cdom]\n", "has no end"),
        ("$import: [set]\n", "import cycle: set.yaml > set.yaml"),
        (BOMB, "expand past the limit"),
        ("deep: " + "[" * 60 + "\n", "nested past the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_other_tasks_and_endless_files_are_refused(describe, refusal, extra, cause):
    assert cause in refusal(describe(definitions=DEFINITIONS + extra))
