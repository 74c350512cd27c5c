"""Stopping a real training process at a known step, and reading what it left."""

import json
import signal
import socket
import time
from contextlib import contextmanager
from pathlib import Path

from mnistlab.training.events import Step

UNTRACKED = ("mlp", "mnist-mini", "run.log_every=10", "run.track=false")
TRACKED = UNTRACKED[:-1]
OWN_MODELS = Path(__file__).with_name("own")  # which tests copy to their working folder
GATED = "model._target_=gated.Gated"
STEPS_PER_EPOCH = 79
GATE_STEP = 100  # at which own/gated.py waits
# An old CPU for torch alone, which spares compiling, and for mnistlab's kernels too.
OLD_TORCH_KERNELS = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}
OLD_CPU = OLD_TORCH_KERNELS | {"NUMBA_CPU_NAME": "generic"}

GATED_SOURCE = (OWN_MODELS / "gated.py").read_text()


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@contextmanager
def held(cli, *args, env=None):
    """The command's process, waiting at the gate. It goes on when the block ends."""
    (cli.folder / "gated.py").write_text(GATED_SOURCE)
    (cli.folder / "hold").touch()
    process = cli.start(*args, env=env)
    try:
        wait_for((cli.folder / "waiting").exists, process)
        yield process
    except BaseException:
        process.kill()
        raise
    finally:
        (cli.folder / "hold").unlink()
        (cli.folder / "waiting").unlink(missing_ok=True)


def stop_at(number, by=signal.SIGINT):
    """An observer that sends this process a signal after that step."""
    return lambda event: isinstance(event, Step) and event.number == number and signal.raise_signal(by)


def receipt_in(run_dir):
    return json.loads(Path(run_dir, "receipt.json").read_bytes())


def outcome(run_dir):
    """All that must not depend on an interruption."""
    receipt = receipt_in(run_dir)
    logged = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    timeless = [
        {k: v for k, v in record.items() if k != "time" and not k.endswith("_s")} for record in logged
    ]
    return receipt["fingerprint"], receipt["digests"], receipt["epochs"], timeless


def store(folder):
    from mlflow import MlflowClient
    from mlflow.utils.file_utils import path_to_local_sqlite_uri

    return MlflowClient(path_to_local_sqlite_uri(folder / "mlflow.db"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def assert_mirrored(client, run_dir, experiment="mnistlab"):
    """MLflow has one run for the folder, with its status, its files and each value once. Return that run."""
    summary = json.loads(Path(run_dir, "run.json").read_text())
    experiment = client.get_experiment_by_name(experiment).experiment_id
    (run,) = client.search_runs([experiment], f"tags.`mnistlab.run_id` = '{summary['id']}'")
    assert run.info.status == summary["status"].upper()
    records = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    recorded = [(k, r["step"], v) for r in records for k, v in r.items() if k not in ("step", "time")]
    logged = [m for key in run.data.metrics for m in client.get_metric_history(run.info.run_id, key)]
    assert sorted((m.key, m.step, m.value) for m in logged) == sorted(recorded)
    for name in ("receipt.json", "weights.safetensors") if summary["status"] == "finished" else ():
        copy = Path(client.download_artifacts(run.info.run_id, name))
        assert copy.read_bytes() == Path(run_dir, name).read_bytes()
    return run
