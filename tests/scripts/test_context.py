"""An honest run verifies, in place after edits and from a bundle in an empty directory."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet
import pytest

import mnistlab
from tests.conftest import Cli
from tests.runs import receipt_in
from tests.scripts.conftest import create_files, needs_linux, needs_view, restrict_system

pytestmark = needs_linux  # elsewhere, what h5py reads is not recorded

PROJECT = {
    ".project-root": "",
    "params.yaml": "value: 0.5\n",
    "package/__init__.py": "VALUE = 2\n",
    "package/value.txt": "3",
    "libraries/installed/__init__.py": "VALUE = 4\n",
    "libraries/installed-1.2.dist-info/INSTALLER": "pip\n",
    "libraries/installed-1.2.dist-info/METADATA": "Name: installed\nVersion: 1.2\n",
    "libraries/installed-1.2.dist-info/RECORD": "installed/__init__.py,,\n",
    "scripts/counter.json": "7",
    **{f"samples/{index}.txt": str(index) for index in range(20)},
}


def record_project(root, *args):
    """Run own/honest.py from a subdirectory of `root`, and bundle it there."""
    create_files(root, PROJECT)
    shutil.copy(Path(__file__).with_name("own") / "honest.py", root / "scripts")
    pyarrow.parquet.write_table(pyarrow.table({"y": [1.0]}), root / "table.parquet")
    with h5py.File(root / "scripts" / "table.h5", "w") as file:
        file["y"] = [1.0]
    np.save(root / "scripts" / "array.npy", np.zeros(3))
    cli = Cli(root / "scripts")
    run = cli.run_json("--no-track", "honest.py", *args, env={"SCALE": "0.25", "UNREAD": "1"})
    return cli, run, cli.json("bundle", "latest", "--with-data", "-o", root / "run.zip")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, offline):
    return record_project(tmp_path_factory.mktemp("honest"))


def verify_elsewhere(bundle, tmp_path, *features, status=0):
    """Check `bundle` in an empty directory, with the library that it names installed."""
    create_files(tmp_path, {name: text for name, text in PROJECT.items() if name.startswith("libraries")})
    (directory := tmp_path / "reader" / "empty").mkdir(parents=True)
    cli = Cli(directory, ["env", f"PYTHONPATH={tmp_path / 'libraries'}", *restrict_system(*features)])
    result = cli.json("verify-repro", "--run", bundle["path"], "--trust-code", status=status)
    assert not any(directory.iterdir())
    return result


def test_record_has_what_the_script_read_and_no_more(recorded):
    _, run, _ = recorded
    record = receipt_in(run["run_dir"])
    assert run["guarantee"] == "portable"
    assert sorted(record["sources"]) == ["honest.py", "package/__init__.py"]
    assert record["environment"]["libraries"]["installed"] == "1.2"
    assert record["context"]["variables"] == {"SCALE": "0.25", "UNSET": None}
    assert record["context"]["config_files"] == ["../package/value.txt", "../params.yaml"]
    samples = [name for name in record["inputs"] if "samples" in name]
    assert len(samples) == 2
    assert record["inputs"].keys() - {*samples, *record["context"]["config_files"]} == {
        *("../table.parquet", "table.h5", "counter.json", "array.npy")
    }


def test_bundle_lists_its_files_by_their_names(recorded):
    _, run, bundle = recorded
    record = receipt_in(run["run_dir"])
    assert bundle["files"] == [*record["sources"], *record["inputs"]]
    readme = zipfile.ZipFile(bundle["path"]).read("README.md").decode()
    assert f"data/{record['inputs']['table.h5']}  table.h5" in readme


def test_bundle_without_data_names_no_unread_sample(recorded, tmp_path):
    cli, _, _ = recorded
    bundle = cli.json("bundle", "latest", "-o", tmp_path / "run.zip")
    assert bundle["needs"] == ["--trust-code", "--data PATH"]
    assert bundle["files"][2:] == ["../package/value.txt", "../params.yaml"]
    state = zipfile.ZipFile(bundle["path"]).read("directory_state.json").decode()
    assert ".project-root" in state and "samples/" not in state


def test_run_is_reproduced_in_place_after_edits(recorded):
    cli, _, _ = recorded
    edits = {
        "params.yaml": "value: 9\n",
        "samples/20.txt": "20",
        "scripts/later.pt": "",
        "package/value.txt": "9",
    }
    create_files(cli.folder.parent, edits | {"package/__init__.py": "VALUE = 9\n"})
    result = cli.json("verify-repro", env={"UNSET": "set"})
    assert result["verdict"] == "reproduced"
    assert "../package/value.txt, ../params.yaml, ../samples/ and 1 more has changed" in result["notes"][0]


@pytest.mark.extended
def test_bundle_is_reproduced_in_an_empty_directory_without_the_view(recorded, tmp_path):
    assert verify_elsewhere(recorded[2], tmp_path, "namespaces")["verdict"] == "reproduced"


@needs_view
@pytest.mark.extended
def test_set_of_absolute_strings_needs_the_view(tmp_path):
    _, _, bundle = record_project(tmp_path / "project", "strings")
    assert verify_elsewhere(bundle, tmp_path / "a")["verdict"] == "reproduced"
    result = verify_elsewhere(bundle, tmp_path / "b", "namespaces", status=2)
    assert "a set of absolute paths" in result["message"]


@pytest.mark.extended
def test_bundle_warns_when_its_first_step_fails_elsewhere(cli, script):
    script("import os\nmodel.weight.data *= len(os.listdir('samples'))\nstep()")
    create_files(cli.folder, {"samples/unread.txt": ""})
    cli.run_json("--no-track", "s.py")
    (warning,) = mnistlab.bundle("latest", "run.zip").warnings
    assert "does not repeat the first step" in warning and "s.py" in warning
    assert mnistlab.bundle("latest", "run.zip", with_data=True).warnings == []


@pytest.mark.extended
def test_failed_replay_shows_the_scripts_own_error(cli, script):
    script(
        """
import hydra, pathlib
@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    step()
    if config.limit < float(pathlib.Path("value.txt").read_text()):
        raise ValueError("the value is past the limit")
main()
"""
    )
    create_files(cli.folder, {"config.yaml": "limit: 1\n", "value.txt": "0"})
    assert cli.run_json("--no-track", "s.py", "limit=2")["guarantee"] == "portable"
    Path("value.txt").write_text("3")
    result = cli.json("verify-repro", status=1)
    assert "ValueError: the value is past the limit" in json.dumps(result)
    assert result["causes"] == ["data: value.txt has other content"]


def test_edited_copy_of_a_config_file_is_refused(recorded, tmp_path):
    cli, run, _ = recorded
    shutil.copytree(cli.folder.parent, tmp_path / "copy")
    directory = tmp_path / "copy" / "scripts" / "runs" / run["run_id"]
    (directory / "data" / receipt_in(directory)["inputs"]["../params.yaml"]).write_text("value: 9\n")
    result = Cli(directory.parents[1]).json("verify-repro", status=2)
    assert "the saved copy of ../params.yaml has changed" in result["message"]
