"""No edit to a receipt earns a better verdict than the truth. One process replays them all."""

from contextlib import chdir

import pytest

import mnistlab
from mnistlab.records.receipt import Receipt
from mnistlab.records.stored_run import StoredRun
from mnistlab.repro.judge import judge
from mnistlab.repro.replay import Options, fresh_process, job_for

OTHER = "f" * 64
ELSEWHERE = {"environment/hardware/cpu": "z80"}
ACCURACY = {"epochs/-1/test_accuracy": 0.999}
RESULTS = {
    "start": OTHER,
    "fingerprint": OTHER,
    "weights": OTHER,
    "best_weights": OTHER,
    "guarantee": "same-setup",
    "digests": [],
    "digests/0": "0 0 0 0 0 0",
    "epochs": [],
    "epochs/0/train_loss": 0.0,
    "epochs/0/validation_accuracy": 1.0,
    "epochs/-1/test_accuracy": 0.999,
    "dataset/digest": OTHER,
    "dataset/classes": ["a", "b", "c"],
    "dataset/sizes/test": 10_000,
    "dataset/mean": [0.5],
    "config/seed": 1,
    "config/optimizer/lr": 0.77,
    "config/trainer/max_steps": 3,
    "config/trainer/max_epochs": 50,
}


@pytest.fixture(scope="module")
def runs(shared_lab):
    plain = shared_lab.train()
    with chdir(shared_lab.path):
        child = mnistlab.resume(plain, max_epoch=3).run_dir
    return {
        "plain": plain,
        "child": child,
        "heir": shared_lab.train(f"run.init_from='{plain.name}'", "seed=5"),
        "native": shared_lab.train("numerics=native"),
    }


@pytest.fixture(scope="module")
def check(shared_lab, runs):
    with chdir(shared_lab.path), fresh_process() as replay:

        def check(run, edits):
            record = Receipt.read(shared_lab.forge(runs[run], shared_lab.path / "forged.json", edits))
            return judge("forged", record, replay(job_for(StoredRun(record), Options())))

        yield check


@pytest.mark.parametrize("run", ["plain", "child", "heir", "native"])
def test_an_honest_receipt_is_reproduced_whatever_its_libraries(check, run):
    result = check(run, {"environment/libraries/numpy": "1.0"})
    assert result.verdict == "reproduced"
    assert any("weights of another run" in note for note in result.notes) == (run == "heir")


@pytest.mark.parametrize("key", RESULTS)
@pytest.mark.parametrize(
    ("run", "prefix"),
    [("plain", ""), ("child", ""), ("child", "parent/receipt/"), ("heir", "parent/receipt/")],
)
def test_every_edited_claim_diverges(check, run, prefix, key):
    assert check(run, {prefix + key: RESULTS[key]}).verdict == "diverged"


@pytest.mark.parametrize(
    ("run", "edits"),
    [
        ("heir", {"parent": None}),
        ("heir", {"parent/relation": "continued"}),
        ("child", {"parent/relation": "weights"}),
        ("child", {"config/model/init": "singa"}),  # no step uses it, but it is not how the run began
        ("plain", ACCURACY | ELSEWHERE | {"guarantee": "same-setup", "native_because": "numerics=native"}),
        ("native", {"guarantee": "portable", "native_because": None}),
        ("native", ACCURACY),
        ("native", ELSEWHERE | {"dataset/digest": OTHER}),
    ],
)
def test_no_story_about_ancestry_or_hardware_excuses_a_difference(check, run, edits):
    assert check(run, edits).verdict == "diverged"


def test_a_child_cannot_pass_its_parents_steps_off_as_a_shorter_run(check, runs):
    parent = Receipt.read(runs["plain"] / "receipt.json").model_dump()
    edits = {key: parent[key] for key in ("digests", "epochs", "weights", "fingerprint")}
    assert check("child", edits | {"config/trainer/max_epochs": 1}).first_divergence.stage == "ancestry"


def test_a_native_run_from_other_hardware_cannot_be_checked(check):
    result = check("native", ELSEWHERE | ACCURACY | {"digests/0": "0 0 0 0 0 0"})
    assert result.verdict == "cannot-check"
    assert result.claimed_accuracy == 0.999
    assert result.recomputed_accuracy not in (None, 0.999)


def test_code_that_the_replay_did_not_use_is_named(check):
    assert "net.py is not the one" in check("plain", {"sources": {"net.py": OTHER}}).notes[0]


def test_an_edited_accuracy_is_blamed_on_the_record(lab):
    result = mnistlab.verify(run=lab.forge(lab.train(), "r.json", ACCURACY | ELSEWHERE))
    assert result.verdict == "diverged"
    assert result.first_divergence.stage == "metrics"
    assert result.causes[0].startswith("record:")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"start"', '"test_accuracy": 1.0, "start"', "test_accuracy is not a known key"),
        ('"start"', '"fingerprint": "0", "start"', "given twice"),
        ('"train_loss"', '"x": NaN, "train_loss"', "finite"),
        ('"sources": {}', '"sources": {"../../x.py": "0"}', "sources"),
        ('"format": 3', '"format": 4', "Upgrade"),
        ('"digests": [', '"digests": ["zz",', "not a whole receipt"),
    ],
)
def test_a_receipt_holds_nothing_that_a_check_would_skip(runs, tmp_path, old, new, message):
    (path := tmp_path / "r.json").write_text((runs["plain"] / "receipt.json").read_text().replace(old, new))
    with pytest.raises(mnistlab.InputError, match=message):
        Receipt.read(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_receipt_saved_on_windows_reads_the_same(runs, tmp_path, encoding):
    original = runs["child"] / "receipt.json"
    (path := tmp_path / "r.json").write_text(original.read_text(), encoding, newline="\r\n")
    assert Receipt.read(path) == Receipt.read(original)
