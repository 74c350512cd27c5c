import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import mnistlab
from mnistlab.errors import InputError
from mnistlab.training.events import Step
from tests.runs import free_port, receipt_in

NET = "resnet18 mnist-mini model.width=4 model.dropout=0.1 augment.crop=1 run.track=false"


def torchrun(cli, words):
    port = free_port()
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    return subprocess.Popen(
        [sys.executable, *launcher.split(), "-m", "mnistlab", *words.split(), "--json"],
        cwd=cli.folder,
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": next(name for name in psutil.net_if_addrs() if name.startswith("lo"))},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def result_of(job):
    output, errors = job.communicate(timeout=600)
    assert job.returncode == 0, errors
    return json.loads(output)  # one document, so only rank 0 printed


@pytest.mark.parametrize("exchange", ["plain", "half", "partial"])
@pytest.mark.extended
def test_two_processes_give_what_one_process_replays(cli, exchange):
    # 5,000 images leave a last batch of 2, too small to share under batch norm.
    run = result_of(torchrun(cli, f"train {NET} -b 119 trainer.max_steps=45 distributed.exchange={exchange}"))
    assert [each["run_id"] for each in mnistlab.list_runs()] == [run["run_id"]]
    assert (run["guarantee"], receipt_in(run["run_dir"])["config"]["distributed"]["world_size"]) == (
        "portable",
        2,
    )
    assert mnistlab.verify().verdict == "reproduced"


@pytest.mark.parametrize("exchange", ["plain", "partial"])
@pytest.mark.extended
def test_four_parts_give_the_same_bits_on_two_processes_as_on_one(cli, exchange):
    words = f"train {NET} -b 40 trainer.max_steps=9 trainer.accumulate=4 trainer.ema=0.9"
    words += f" distributed.exchange={exchange}"
    assert result_of(torchrun(cli, words))["fingerprint"] == cli.json(*words.split())["fingerprint"]


@pytest.mark.extended
def test_two_processes_of_the_general_engine_give_what_one_process_replays(cli):
    run = result_of(torchrun(cli, "train vit mnist-mini -b 16 trainer.max_steps=6 run.track=false"))
    assert (run["guarantee"], receipt_in(run["run_dir"])["engine"]) == ("portable", "general")
    assert mnistlab.verify().verdict == "reproduced"


@pytest.mark.parametrize(("exchange", "closeness"), [("plain", 1e-5), ("half", 1e-3), ("partial", 0.1)])
def test_ranks_share_the_global_batch_and_report_global_metrics(train, exchange, closeness):
    """The last batch has 2 images for 3 ranks."""

    def run(*overrides):
        steps = []
        result = train("mlp", *overrides, max_epoch=1, batch_size=98, observer=steps.append)
        return result, sum(event.samples for event in steps if isinstance(event, Step))

    (alone, _), (shared, samples) = run(), run("distributed.world_size=3", f"distributed.exchange={exchange}")
    assert samples == 5000
    assert shared.fingerprint != alone.fingerprint
    for key in ("train_loss", "train_accuracy", "test_loss", "test_accuracy"):
        assert shared.epochs[0][key] == pytest.approx(alone.epochs[0][key], rel=closeness)


@pytest.mark.parametrize(("exchange", "victim"), [("plain", "rank 1"), ("partial", "torchrun")])
@pytest.mark.extended
def test_a_dead_rank_or_a_signal_ends_the_job_and_it_resumes(cli, train, exchange, victim):
    options = f"trainer.max_steps=1000 run.checkpoint_seconds=0.05 distributed.exchange={exchange}"
    job = torchrun(cli, f"train mlp mnist-mini run.track=false {options}")
    while not list(cli.folder.glob("runs/*/checkpoints/step-*")):
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.005)
    if victim == "torchrun":
        job.send_signal(signal.SIGTERM)
    else:
        next(child for child in psutil.Process(job.pid).children() if child.environ()["RANK"] == "1").kill()
    errors = job.communicate(timeout=600)[1]
    assert job.returncode != 0
    assert ("is saved at step" if victim == "torchrun" else "rank 0 lost another process") in errors
    assert "mnistlab resume" in errors

    resumed = result_of(torchrun(cli, "resume")) if victim == "rank 1" else vars(mnistlab.resume())
    whole = train("mlp", "distributed.world_size=2", *options.split())
    for key in ("fingerprint", "epochs", "digests"):
        assert receipt_in(resumed["run_dir"])[key] == receipt_in(whole.run_dir)[key]


def test_a_native_model_can_be_shared_but_not_change_over_mid_run(own_model):
    native = "(x.abs() + 2).lgamma()"
    assert "lgamma" in own_model(f"return self.head({native})", "distributed.world_size=2").native_because
    with pytest.raises(InputError, match="numerics=native"):
        own_model(f"return self.head({native} if self.calls > 8 else x)", "distributed.world_size=2")
