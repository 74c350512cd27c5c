"""Kill training at random moments, and check that each resume ends as the uninterrupted run does.

python -m benchmarks.kills --count 100
"""

import argparse
import logging
import multiprocessing
import random
import sys
import tempfile
import time
from contextlib import chdir
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import mnistlab
from mnistlab.api.fit import Result
from mnistlab.records.receipt import Receipt
from mnistlab.training.events import Event, Step

# A checkpoint after every step, so that many kills fall inside a write.
JOB = (
    *("mlp", "mnist-mini", "optimizer=adam", "schedule=cosine", "augment.crop=2", "dataset.validation=0.1"),
    *("trainer.batch_size=256", "run.log_every=5", "run.checkpoint_seconds=0", "run.track=false"),
)
LONGEST_DELAY = 0.02  # seconds from the chosen step to the kill

# Each victim is forked from one process that has imported torch.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["mnistlab.api.train", "mnistlab.training.trainer"])


def victim(folder: str, step: int, pipe: Connection) -> None:
    def announce(event: Event) -> None:
        if isinstance(event, Step) and event.number == step:
            pipe.send(step)

    with chdir(folder):
        mnistlab.train(*JOB, observer=announce)


def kill_near(folder: str, step: int, delay: float) -> None:
    reader, writer = processes.Pipe(duplex=False)
    process = processes.Process(target=victim, args=(folder, step, writer))
    process.start()
    writer.close()
    reader.recv()
    time.sleep(delay)
    process.kill()
    process.join()


def outcome(result: Result) -> tuple[Any, ...]:
    receipt = Receipt.read(result.run_dir / "receipt.json")
    return receipt.fingerprint, receipt.digests, receipt.epochs, receipt.best_weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    lots = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        expected = outcome(mnistlab.train(*JOB))
    kills = in_writes = same = 0
    while kills < options.count:
        with tempfile.TemporaryDirectory() as folder:
            kill_near(folder, lots.randint(1, len(expected[1])), lots.uniform(0, LONGEST_DELAY))
            with chdir(folder):
                if mnistlab.list_runs(status="finished"):  # too late: it does not count
                    continue
                kills += 1
                in_writes += any(Path("runs").glob("*/checkpoints/.*"))
                same += outcome(mnistlab.resume(None, f"device.threads={lots.choice([1, 2])}")) == expected
    print(f"{same} of {kills} resumes ended on the uninterrupted fingerprint, step digests and metrics")
    print(f"{in_writes} of the kills left a checkpoint half written")
    sys.exit(same != kills)


if __name__ == "__main__":
    main()
