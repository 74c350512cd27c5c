"""Receipts that 0.2.0 wrote. A wrong run is called so, and a correct one still replays to its bits."""

import shutil
from pathlib import Path

import pytest

import mnistlab
from mnistlab.records.receipt import Receipt
from mnistlab.records.stored_run import StoredRun
from mnistlab.repro.judge import judge
from mnistlab.repro.replay import Options, fresh_process, job_for

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "faults-of-0.2.0", tmp_path / "work"))
    shutil.copy(HERE / "0.2.0" / "digits.npz", ".")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("OwnGradient", "mnistlab 0.2.0 trained this model wrongly: it mishandled autograd.Function Halved"),
        ("ClonesAParameter", "mnistlab 0.2.0 probably trained this model wrongly"),
    ],
)
def test_a_wrong_run_is_called_so(name, cause):
    result = mnistlab.verify(run=f"{name}.json", trust_code=True)
    assert result.verdict == "diverged" and result.causes[0].startswith(cause)


def test_the_others_replay_with_a_note_of_what_a_new_run_would_not_do():
    notes = {
        "ComputedAtImport": "not portable, whatever it says, because of linspace in models.py, line 8",
        "WideHead": "the model gives 12 scores",
        "SeedsItself": "ignore the manual_seed",
        **dict.fromkeys(["SeedsPython", "KeepsAnAverage", "LearnedLoss"]),
    }
    with fresh_process() as replay:
        for name, note in notes.items():
            record = Receipt.read(Path(f"{name}.json"))
            result = judge(name, record, replay(job_for(StoredRun(record), Options(trust_code=True))))
            assert result.verdict == "reproduced", name
            assert [note in text for text in result.notes] == [True] * bool(note)
            assert result.guarantee == ("same-setup" if name == "ComputedAtImport" else "portable")
