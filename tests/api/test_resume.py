import shutil
from array import array
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import mnistlab
from mnistlab import InputError
from mnistlab.records.receipt import Receipt
from mnistlab.training import checkpoints
from mnistlab.training.events import History, Step
from tests.runs import GATED, GATED_SOURCE, UNTRACKED, outcome

OFTEN = "run.checkpoint_seconds=0"


def interrupted(*job, step=85):
    def stop(event):
        if isinstance(event, Step) and event.number == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mnistlab.train(*job, OFTEN, observer=stop)
    return Path(mnistlab.list_runs()[0]["run_dir"])


def save_data(path, first_pixel=0):
    images, labels = np.random.default_rng(0).integers(0, 256, (60, 16, 16), np.uint8), np.arange(60) % 3
    images[0, 0, 0] = first_pixel
    np.savez(path, x_train=images, y_train=labels, x_test=images[:9], y_test=labels[:9])


def small(model="mlp"):
    save_data("data.npz")
    return model, "data.npz", "trainer.batch_size=8", "run.track=false"


def test_mid_epoch_in_a_moved_folder_on_another_thread_count(cli, uninterrupted, monkeypatch):
    (cli.folder / "old").mkdir()
    monkeypatch.chdir("old")
    interrupted(*UNTRACKED, "device.threads=2")
    monkeypatch.chdir((cli.folder / "old").rename(cli.folder / "new place"))
    result = mnistlab.resume(None, "device.threads=1")
    assert result.threads == 1
    assert outcome(result.run_dir) == uninterrupted


@pytest.mark.parametrize(
    "job",
    [
        ("simpleconv3", "optimizer=adam", "schedule=one_cycle", "augment.crop=2", "dataset.validation=0.2"),
        ("cnn", "model.dropout=0.5"),
        ("cnn", "model.dropout=0.5", "numerics=native"),
    ],
)
def test_every_kind_of_state_is_restored(cli, job):
    job = (*small(job[0]), *job[1:], "run.log_every=3")
    expected = outcome(mnistlab.train(*job).run_dir)
    interrupted(*job, step=10)
    assert outcome(mnistlab.resume().run_dir) == expected


def test_a_native_run_keeps_its_thread_count(cli):
    interrupted(*small(), "numerics=native", "device.threads=1", step=3)
    with pytest.raises(InputError, match="same hardware, libraries and thread count"):
        mnistlab.resume(None, "device.threads=2")


def test_a_native_run_resumes_after_an_upgrade_of_mnistlab_and_python(cli, monkeypatch):
    job = (*small(), "numerics=native")
    expected = outcome(mnistlab.train(*job).run_dir)
    interrupted(*job, step=3)
    monkeypatch.setattr("mnistlab.records.environment.__version__", "99.0")
    monkeypatch.setattr("platform.python_version", lambda: "3.99.0")
    assert outcome(mnistlab.resume().run_dir) == expected


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-5] + bytes([b[-5] ^ 1]) + b[-4:], lambda b: b""]
)
@pytest.mark.parametrize("count", [1, 3])
def test_damaged_checkpoints_are_skipped(cli, caplog, damage, count):
    expected = outcome(mnistlab.train(*small()).run_dir)
    for path in (damaged := sorted(interrupted(*small(), step=9).glob("checkpoints/*"))[-count:]):
        path.write_bytes(damage(path.read_bytes()))
    events = []
    assert outcome(mnistlab.resume(observer=events.append).run_dir) == expected
    assert events[0].step == (8 if count == 1 else 0)
    assert "damaged checkpoint" in caplog.text and damaged[-1].name in caplog.text


def test_a_checkpoint_is_one_safetensors_file_with_named_extras(tmp_path):
    history = History(array("Q", [2**63, 1]))
    saved = checkpoints.Checkpoint({"w": np.ones(2, np.float32)}, history, {"note": ["any", 1]})
    checkpoints.save(tmp_path, saved, keep=2)
    (path,) = tmp_path.iterdir()
    assert safe_open(path, "numpy").get_tensor("w").tolist() == [1, 1]
    assert checkpoints.load(path)[1:] == saved[1:]


def test_retention_spares_the_best_and_final_weights(cli):
    result = mnistlab.train(*small(), OFTEN, "run.keep_checkpoints=2", "dataset.validation=0.2", max_epoch=6)
    assert len(list(result.run_dir.glob("checkpoints/*"))) == 2
    assert result.best_epoch["epoch"] < 6
    assert mnistlab.evaluate(split="validation", best=True).loss == result.best_epoch["validation_loss"]
    assert mnistlab.evaluate(split="validation").loss == result.epochs[-1]["validation_loss"]


def test_a_long_run_of_short_epochs_is_saved_less_and_less_often(cli):
    result = mnistlab.train(*small()[:2], "run.track=false", max_epoch=106)
    assert [int(path.stem[5:]) for path in sorted(result.run_dir.glob("checkpoints/*"))] == [103, 105, 106]


def test_a_run_too_long_for_a_receipt_says_so_at_its_start(cli, caplog):
    interrupted(*small(), "trainer.max_steps=3000001", step=1)
    assert "past 3,000,000 steps" in caplog.text


def test_changed_data_is_refused_until_the_original_is_named(cli):
    interrupted(*small(), step=3)
    shutil.copy("data.npz", "kept.npz")
    save_data("data.npz", first_pixel=1)
    with pytest.raises(InputError, match="the data has changed"):
        mnistlab.resume()
    assert len(mnistlab.resume(None, "dataset.source=kept.npz").epochs) == 2


def test_the_saved_source_is_used_and_must_be_unchanged(cli, caplog):
    Path("gated.py").write_text(GATED_SOURCE)
    interrupted(*small(), GATED, step=3)
    (saved,), edited = Path("runs").glob("*/source/gated.py"), GATED_SOURCE.replace("(x)", "(2 * x)")
    expected = mnistlab.train(*small(), GATED).fingerprint
    for path in (Path("gated.py"), saved):
        path.write_text(edited)
    for trust_code in (False, True):
        with pytest.raises(InputError, match=r"source has changed.*gated\.py"):
            mnistlab.resume(trust_code=trust_code)
    saved.write_text(GATED_SOURCE)
    assert mnistlab.resume().fingerprint == expected
    assert "gated.py has changed since" in caplog.text


def test_changed_config_is_refused(cli):
    config = interrupted(*small(), step=3) / "config.yaml"
    with pytest.raises(InputError, match="seed cannot change"):
        mnistlab.resume(None, "seed=1")
    config.write_text(config.read_text().replace("batch_size: 8", "batch_size: 9"))
    with pytest.raises(InputError, match=r"config has changed.*trainer\.batch_size"):
        mnistlab.resume()


def test_a_finished_run_needs_more_epochs(finished):
    for run, epochs, reason in [(None, None, "no interrupted"), ("latest", None, "-m"), (None, 2, "epoch 2")]:
        with pytest.raises(InputError, match=reason):
            mnistlab.resume(run, max_epoch=epochs)


@pytest.mark.parametrize("extra", [(), ("trainer.patience=5",)])
def test_a_child_ends_as_one_longer_run_does(cli, extra):
    longer = mnistlab.train(*small(), *extra, max_epoch=3)
    parent = mnistlab.train(*small(), *extra, max_epoch=2)
    before = {path: path.read_bytes() for path in parent.run_dir.rglob("*") if path.is_file()}
    child = mnistlab.resume(max_epoch=3)
    assert child.parent_id == parent.run_id != child.run_id
    assert outcome(child.run_dir)[:3] == outcome(longer.run_dir)[:3]
    assert {path: path.read_bytes() for path in before} == before


def test_children_record_their_ancestry_and_verify_without_it(cli, finished):
    child = cli.json("resume", "-m", 3)
    heir = mnistlab.train(*UNTRACKED, f"run.init_from='{child['run_id']}'", "trainer.max_steps=2")
    assert heir.epochs[0]["train_accuracy"] > 0.8
    parent = Receipt.read(heir.run_dir / "receipt.json").parent
    assert parent.relation == "weights"
    assert parent.receipt.run_id == child["run_id"]
    assert parent.receipt.parent.relation == "continued"
    assert parent.receipt.parent.receipt.run_id == finished.name
    shutil.rmtree(finished)
    for run in (child["run_id"], heir.run_id):
        assert cli.json("verify-repro", "--run", run)["verdict"] == "reproduced"


def test_weights_that_do_not_fit_start_no_run(finished):
    with pytest.raises(InputError, match="do not fit"):
        mnistlab.train(*UNTRACKED, "run.init_from=latest", hidden_size=7)
    assert list(finished.parent.glob("*/")) == [finished]


@pytest.mark.parametrize("text", ["???", "${seed} \\${x", "${oc.env:NO_SUCH_VARIABLE}", "on oc.env"])
@pytest.mark.parametrize("more", [[], ["seed=${oc.env:OWN_SEED}"]])
def test_names_and_tags_stay_as_typed(cli, monkeypatch, text, more):
    monkeypatch.setenv("OWN_SEED", "3")
    run = mnistlab.train(*small(), *more, max_epoch=1, name=text, tags={"note": text})
    mnistlab.resume(run.run_id, max_epoch=2)
    assert [(each["name"], each["tags"]) for each in mnistlab.list_runs()] == [(text, {"note": text})] * 2
