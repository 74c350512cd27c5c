"""A sweep's bundle is reproduced only if its summary is the table that its trials give."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import mnistlab
from mnistlab.repro.judge import Verification, combine
from mnistlab.repro.sweep_check import check_summary

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("released/*/expected.json"))


def bundle_released_sweep(release, directory, **options):
    with chdir(shutil.copytree(release, directory / "work")):
        sweep_id = json.loads(Path("expected.json").read_text())["sweep"]["id"]
        path = mnistlab.bundle_sweep(sweep_id, directory / "sweep.zip", with_data=True, **options).path
    shutil.unpack_archive(path, directory / "unpacked")
    return directory / "unpacked"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory, offline):
    return bundle_released_sweep(RELEASES[-1], tmp_path_factory.mktemp("sweep"))


def check_without_replay(directory):
    trials = combine([Verification("trial", "reproduced", "")])
    return check_summary(trials, directory, sorted((directory / "trials").iterdir()))


@pytest.mark.extended
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_anonymous_summary_of_each_release_is_accepted(release, tmp_path):
    assert check_without_replay(bundle_released_sweep(release, tmp_path, anonymous=True)).causes == []


def remove_trial(summary, directory):
    min((directory / "trials").iterdir()).unlink()


def remove_trial_and_entry(summary, directory):
    remove_trial(summary, directory)
    del summary["trials"][0]


def remove_setting(summary, directory):
    for path in (directory / "trials").glob("setting-2-*"):
        path.unlink()
    summary["trials"] = [trial for trial in summary["trials"] if trial["setting"] == 1]
    del summary["settings"][1]


def swap_values(summary, _):
    first, second = summary["settings"]
    first["values"], second["values"] = second["values"], first["values"]


def edit_csv(_, directory):
    (path := directory / "summary.csv").write_text(path.read_text().replace("0.", "0.9"))


@pytest.mark.parametrize(
    ("tamper", "expected"),
    [
        (remove_trial, "is missing"),
        (remove_trial_and_entry, "setting 1 has no entry for seed"),
        (remove_setting, "not all the settings"),
        (swap_values, "was not trained with"),
        (edit_csv, "summary.csv differs"),
        (lambda summary, _: summary["trials"][0].update(test_accuracy=0.999), "test_accuracy 0.999"),
        (lambda summary, _: summary["settings"][0]["test_accuracy"].update(mean=0.999), "mean 0.999"),
        (lambda summary, _: summary["settings"][0].update(rank=7), "rank 7"),
        (lambda summary, _: summary.update(settings=[]), "does not describe a sweep"),
    ],
)
def test_tampered_sweep_diverges(unpacked, tmp_path, tamper, expected):
    directory = shutil.copytree(unpacked, tmp_path / "copy")
    summary = json.loads((directory / "summary.json").read_text())
    tamper(summary, directory)
    (directory / "summary.json").write_text(json.dumps(summary))
    result = check_without_replay(directory)
    assert result.exit_status == 1
    assert expected in result.causes[0]


@pytest.mark.extended
def test_command_prints_the_recomputed_table_and_fails_without_a_trial(unpacked, cli):
    mean = json.loads((unpacked / "summary.json").read_text())["settings"][1]["test_accuracy"]["mean"]
    remove_trial(None, directory := shutil.copytree(unpacked, cli.folder / "copy"))
    shutil.make_archive("short", "zip", directory)
    output = cli("verify-repro", "--run", "short.zip", status=1).stdout
    assert f"{mean:.4f} ±" in output
    assert "3 of 3 reproduced, but the sweep differs in the summary: the trial of setting 1" in output
