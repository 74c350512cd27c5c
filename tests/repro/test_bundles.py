import shlex
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mnistlab
from mnistlab.data import entry
from mnistlab.data.contents import Contents
from mnistlab.data.dataset import Split
from mnistlab.data.reading import Reading
from mnistlab.repro.locate import locate
from mnistlab.repro.packed_dataset import PackedDataset, pack, packed_path


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_documented_bundle_is_checked_from_an_empty_folder(cli, example):
    train, make, check = (shlex.split(line)[1:] for line in example("bundles.md", "mnistlab bundle"))
    accuracy = cli.json(*train, "run.track=false")["epochs"][-1]["test_accuracy"]
    cli(*make)
    held = members("result.zip")
    names = {"README.md", "config.yaml", "receipt.json", "report.html", "requirements.txt"}
    assert set(held) == names | {"weights.safetensors"}
    assert shlex.join(check).encode() in held["README.md"] and b"torch==" in held["requirements.txt"]
    assert b"mnistlab==" not in held["requirements.txt"]  # pip would look for a stranger's package
    shutil.rmtree("runs")
    assert f"{accuracy:.4f} claimed, {accuracy:.4f} recomputed" in cli(*check).stdout
    assert [path.name for path in Path().iterdir()] == ["result.zip"]


def test_an_anonymous_bundle_of_a_child_with_code_and_data(lab, monkeypatch):
    (home := lab.path / "home" / "zaphod").mkdir(parents=True)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("LOGNAME", "zaphod")
    monkeypatch.setattr(socket, "gethostname", lambda: "heartofgold.example")
    for i in range(24):
        (folder := home / "zaphod_photos" / ["cat", "dog"][i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(i).integers(0, 255, (4, 4), np.uint8)).save(
            folder / f"zaphod{i}.png"
        )
    lab.edit_model(
        "import random", f"# 作者Zaphod on heartofgold, github.com/beeble/brox\nimport random\nA = r'{home}'"
    )
    commit = "-c user.name=x -c user.email=x@example.org commit -q --allow-empty -m x"
    for command in ("init -q", "remote add origin git@example.org:beeble/brox.git", commit):
        subprocess.run(["git", *command.split()], check=True)
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    parent = lab.train(model="net", data=home / "zaphod_photos", name="zaphod-1", tags={"by": "trillian"})
    run = mnistlab.resume(parent, max_epoch=3).run_dir

    def leaks(**options):
        made = mnistlab.bundle(run, "b.zip", **options)
        content = repr(members(made.path)).lower()
        words = ("zaphod", "heartofgold", "beeble", "trillian", head, str(lab.path).lower())
        return made, [word for word in words if word in content], len(words)

    made, found, count = leaks()
    assert len(found) == count and made.command.endswith("--trust-code --data PATH")
    assert b'class="pictures"' not in members("b.zip")["report.html"]
    made, found, _ = leaks(anonymous=True, with_data=True)
    assert found == [] and made.command.endswith("b.zip --trust-code")
    assert b"recall" in members("b.zip")["report.html"]

    shutil.rmtree(home / "zaphod_photos")
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    assert "--trust-code" in mnistlab.verify(run=made.path).message
    result = mnistlab.verify(run=made.path, trust_code=True)
    assert result.verdict == "reproduced"
    assert result.notes == []


def test_bundled_data_is_hashed_and_cannot_pose_as_a_built_in(lab):
    run = lab.train()
    shutil.unpack_archive(mnistlab.bundle(run, "b.zip", with_data=True).path, "unpacked")
    lab.forge(run, "unpacked/receipt.json", {"config/dataset/source": "mnist-mini"})
    assert mnistlab.verify(run="unpacked").verdict == "diverged"
    lab.forge(run, "unpacked/receipt.json")
    lab.write_data(next(Path("unpacked/data").iterdir()), pixel=1)
    again = shutil.make_archive("again", "zip", base_dir="unpacked")
    assert mnistlab.verify(run=again).first_divergence.stage == "data"


def test_bundled_data_with_many_classes_and_a_gap_keeps_its_labels(tmp_path):
    labels = np.array([0, 2, 1200])
    split = Split(np.zeros((3, 2, 2, 1), np.uint8), labels)
    classes = tuple(f"class {n}" for n in range(1201))
    data = entry.write(
        tmp_path / "a", "a", Contents.of({"train": split, "test": split}, classes), Reading(), {}
    ).dataset
    pack(data, tmp_path)
    path = packed_path(tmp_path, data.digest)
    assert PackedDataset(classes=classes, path=path).load(tmp_path).digest == data.digest
    with pytest.raises(mnistlab.InputError, match="not among its classes"):
        PackedDataset(classes=classes[:-1], path=path).load(tmp_path)


def test_a_bundle_that_powershell_zipped_again_and_mail_renamed(lab):
    run = lab.train(model="net")
    with zipfile.ZipFile("b.zi_", "w") as archive:
        for name in ("receipt.json", "config.yaml", "source/net.py"):
            archive.writestr(f"b/{name}".replace("/", "\\"), (run / name).read_bytes())
    with locate("b.zi_") as run:
        assert (run.home / "source/net.py").is_file()
        with locate(run.home / "receipt.json") as by_its_receipt:
            assert by_its_receipt.home == run.home


def test_what_no_reader_could_check_is_not_bundled(lab, monkeypatch):
    run = lab.train()
    with pytest.raises(mnistlab.InputError, match=r"Name a \.zip"):
        mnistlab.bundle(run, "net.py")
    lab.write_data("tiny.npz", pixel=1)
    with pytest.raises(mnistlab.InputError, match="has changed"):
        mnistlab.bundle(run, "b.zip", with_data=True)
    monkeypatch.setenv("SEED", "3")
    with pytest.raises(mnistlab.InputError, match="seed comes from the environment"):
        mnistlab.bundle(lab.train("seed=${oc.env:SEED}"), "b.zip")
    assert not Path("b.zip").exists()
