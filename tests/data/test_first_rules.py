"""Sources that 0.2.0 read otherwise, or that are now refused, give its runs what they had."""

from contextlib import suppress

import numpy as np
import pytest

from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.config.schema import parse
from mnistlab.data.load import load_configured
from mnistlab.errors import InputError
from tests.data import samples

IMAGES, LABELS = (array[:8] for array in samples.digits()["train"])
DEEP = IMAGES * np.uint16(4)


def folders(root, *names, images=IMAGES):
    for place, name in enumerate(names):
        for row in range(2):
            samples.write_image(root / name / f"{row}.png", images[2 * place + row])
    return root


def emnist(root):
    for name, data in samples.idx_files({"train": (IMAGES, LABELS + 1)}).items():
        (root / f"emnist-letters-{name}").write_bytes(data)
    return root


def table(root, text, encoding="utf-8"):
    (root / "a.csv").write_bytes(text.encode(encoding))
    return root / "a.csv"


def with_splits(root):
    lines = samples.csv_text(IMAGES, LABELS).splitlines()
    return table(root, "\n".join(map(",".join, zip(lines, ["split", *["train", "test"] * 4], strict=True))))


def arrays(root, images):
    return samples.write_npz(root / "a.npz", {"train": (images, LABELS)})


SOURCES = {
    "test as a class": lambda root: folders(root, "a", "b", "test"),
    "a parent as a class": lambda root: folders(root, "Dataset/a", "Dataset/b", "Examples"),
    "renamed classes": lambda root: folders(root, "train/train/a", "train/train/b", "val/0", "val/1"),
    "deep files": lambda root: folders(root, "a", "b", images=DEEP),
    "deep arrays": lambda root: arrays(root, DEEP),
    "planes": lambda root: arrays(root, np.stack([IMAGES, ~IMAGES, IMAGES // 2], 1).reshape(8, -1)),
    "emnist": emnist,
    "windows-1252": lambda root: table(root, samples.csv_text(IMAGES, ["thé", "café"] * 4), "cp1252"),
    "a split column": with_splits,
}
AS_0_2_0_READ_THEM = {
    "test as a class": ("afc1f94b98f9fe0b", "a,b,test"),
    "a parent as a class": ("f27380a43a422208", "Dataset,Examples"),
    "renamed classes": ("c0fc38ebe3a1f9b5", "0,1,a,b"),
    "deep files": ("a0d60952219777ea", "a,b"),
    "deep arrays": ("446e4b110433388b", "0,1"),
    "planes": ("831034009d3e32b2", "0,1"),
    "emnist": ("75b1f11b359c904b", "0,1,2"),
    "windows-1252": ("08f900f2cb14663f", "café,thé"),
    "a split column": ("307ac565fafeaa12", "0,1"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_config_without_rules_reads_as_its_release_did(tmp_path, kind):
    composed = compose(Request("mlp", source := SOURCES[kind](tmp_path)))
    old_keys = ("source", "size", "channels", "image_root", "mean", "std", "validation", "split_seed")
    stored = composed.stored | {"dataset": {key: composed.stored["dataset"][key] for key in old_keys}}
    then = load_configured(parse(stored).dataset)
    assert (then.digest[:16], ",".join(then.classes)) == AS_0_2_0_READ_THEM[kind]
    with suppress(InputError):  # today's rules are not served what the cache now holds
        assert load_configured(composed.config.dataset).digest != then.digest, source
