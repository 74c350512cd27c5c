"""The same small dataset, written in each format."""

import gzip
import io
import json
import struct
import tarfile

import numpy as np
import pyarrow.parquet
from PIL import Image

from mnistlab.data.download.fetch import SAMPLE

DEFINITIONS = """\
$dsdl-version: "0.5.0"
Digits:
  $def: class_domain
  classes: ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]
Sample:
  $def: struct
  $params: [cdom]
  $fields:
    picture: Image
    digit: Label[dom=$cdom]
"""


def digits(train=4, test=2):
    """Real digits, so many a class and sorted by class, as {split: (images, labels)}."""
    splits = {}
    with np.load(SAMPLE) as sample:
        for split, count in (("train", train), ("test", test)):
            images, labels = sample[f"x_{split}"], sample[f"y_{split}"]
            rows = np.concatenate([np.flatnonzero(labels == digit)[:count] for digit in range(10)])
            splits[split] = images[rows], labels[rows]
    return splits


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_npz(path, splits):
    arrays = {f"{axis}_{split}": pair[i] for split, pair in splits.items() for i, axis in enumerate("xy")}
    np.savez(path, **arrays)
    return path


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def idx_files(splits):
    files = {}
    for split, (images, labels) in splits.items():
        prefix = "t10k" if split == "test" else split
        files[f"{prefix}-images-idx3-ubyte.gz"] = gzip.compress(idx_bytes(images))
        files[f"{prefix}-labels-idx1-ubyte.gz"] = gzip.compress(idx_bytes(labels))
    return files


def write_idx(folder, splits):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in idx_files(splits).items():
        (folder / name).write_bytes(data)
    return folder


def write_folder(folder, splits):
    for split, (images, labels) in splits.items():
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            write_image(folder / split / str(label) / f"{row}.png", image)
    return folder


def csv_text(images, labels):
    header = ["label", *(f"pixel{place}" for place in range(images[0].size))]
    rows = [[label, *image.ravel()] for image, label in zip(images, labels, strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in [header, *rows])


def write_csv(folder, splits):
    folder.mkdir()
    for split, pair in splits.items():
        (folder / f"digits_{split}.csv").write_text(csv_text(*pair))
    return folder


def write_dsdl(folder, splits):
    write_folder(folder / "original", splits)
    (folder / "dsdl/defs").mkdir(parents=True)
    (folder / "dsdl/defs/digits.yaml").write_text(DEFINITIONS)
    for split, (_, labels) in splits.items():
        place = folder / f"dsdl/set-{split}"
        place.mkdir()
        samples = [{"picture": f"{split}/{y}/{row}.png", "digit": str(y)} for row, y in enumerate(labels)]
        (place / f"{split}_samples.json").write_text(json.dumps({"samples": samples}))
        (place / f"{split}.yaml").write_text(
            '$dsdl-version: "0.5.0"\n$import: [../defs/digits]\nmeta: {name: digits}\n'
            f"data:\n  sample-type: Sample[cdom=Digits]\n  sample-path: {split}_samples.json\n"
        )
    return folder / "dsdl/set-train/train.yaml"


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_shard(path, columns, classes=None):
    table = pyarrow.table(columns)
    if classes:
        features = {name: {"names": names, "_type": "ClassLabel"} for name, names in classes.items()}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)
    return path


def write_parquet(folder, splits):
    for split, (images, labels) in splits.items():
        columns = {"image": [{"bytes": png(image), "path": None} for image in images], "label": labels}
        write_shard(folder / f"data/{split}-00000-of-00001.parquet", columns)
    return folder


def write_listed(folder, splits, table="labels.csv"):
    rows = []
    for split, (images, labels) in splits.items():
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            write_image(folder / f"images/{split}{row}.png", image)
            rows.append({"file": f"{split}{row}.png", "label": int(label), "split": split})
    lines = [",".join(map(str, cells)) for cells in (rows[0], *(row.values() for row in rows))]
    (folder / table).write_text("\n".join(lines if table.endswith(".csv") else map(json.dumps, rows)))
    return folder


def tar_bytes(members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()
