"""What the system call monitor and the sandbox cost, against a checkout of 0.3.0, which had neither.

python -m benchmarks.replay_overhead CHECKOUT [ROUNDS]
"""

import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measuring import PROJECT, medians, run, seconds
from benchmarks.scripts import EXAMPLES
from benchmarks.tables import Rows, cell, print_table

FILE_COUNT = 10_000
READS_FILES = """
import pathlib, torch
model = torch.nn.Linear(1000, 1)
for epoch in range(2):
    rows = [list(path.read_bytes()) for path in pathlib.Path("samples").iterdir()]
    model(torch.tensor(rows) / 255).mean().backward()
    model.weight.data -= 0.01 * model.weight.grad
"""
COMMANDS = {
    "`tiny_mlp.py`": "tiny_mlp.py",
    "`with_lightning.py --epochs 1`": "with_lightning.py --epochs 1",
    f"a script that reads {FILE_COUNT:,} files twice": "reads_files.py",
}


def create_project(directory: Path) -> str:
    shutil.copytree(EXAMPLES, directory)
    (directory / "reads_files.py").write_text(READS_FILES)
    (directory / "samples").mkdir()
    for index in range(FILE_COUNT):
        (directory / "samples" / f"{index}.bin").write_bytes(index.to_bytes(2) * 500)
    return str(directory)


def compare_checkouts(checkout: str, rounds: int, root: Path) -> Rows:
    yield ["script", "0.3.0", "now", "difference"]
    versions = [(path, create_project(root / str(index))) for index, path in enumerate((checkout, PROJECT))]
    for label, script in COMMANDS.items():
        for path, directory in versions:  # which also compiles the kernels
            run(f"mnistlab run --no-track {script}", directory, PYTHONPATH=path)
        trials = [partial(seconds, "mnistlab verify-repro", cwd, PYTHONPATH=path) for path, cwd in versions]
        before, after = medians(rounds, *trials)
        yield [label, f"{cell(before)} s", f"{cell(after)} s", f"{after - before:+.2f} s"]


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        rounds = int(sys.argv[2]) if sys.argv[2:] else 3
        print_table(compare_checkouts(str(Path(sys.argv[1]).absolute()), rounds, Path(directory)))
