"""Measure the tables of docs/speed.md, and print them."""

import argparse
import os
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import (
    endurance,
    finetuning,
    folders,
    inference,
    interface,
    main_job,
    memory,
    public_steps,
    scripts,
    steps,
    threads,
)
from benchmarks.tables import Options, print_table

PARTS = {
    "main-job": main_job.against_peers,
    "first-use": main_job.first_use,
    "steps": steps.against_torch,
    "threads": threads.against_torch,
    "memory": memory.against_torch,
    "folders": folders.against_peers,
    "layouts": folders.layouts,
    "growth": folders.growth,
    "inference": inference.against_peers,
    "interface": interface.every_job,
    "endurance": endurance.hundred_epochs,
}
# These need torchvision, timm and Lightning, and run only when they are named.
PUBLIC = {
    "public": public_steps.tuned_on,
    "kept-aside": public_steps.kept_aside,
    "native": public_steps.native,
    "finetuning": finetuning.against_script,
    "scripts": scripts.against_python,
    "script-bits": scripts.across_setups,
    "script-curves": scripts.curves,
    "other-peers": public_steps.other_peers,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument(
    "parts", nargs="*", metavar="PART", help=f"by default {', '.join(PARTS)}; also {', '.join(PUBLIC)}"
)
parser.add_argument("--rounds", type=int, default=3, help="each ratio is of medians over this many")
parser.add_argument(
    "--folder", type=Path, help="32x32 RGB images in train/CLASS and test/CLASS; by default made from MNIST"
)
parser.add_argument("--case", action="append", default=[], help="only the steps whose name holds this")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS | PUBLIC):
    parser.error(f"there is no part called {unknown.pop()}")

options = Options(arguments.rounds, arguments.folder and arguments.folder.absolute(), arguments.case)
os.environ.pop("MLFLOW_TRACKING_URI", None)
for name in arguments.parts or PARTS:
    print(f"\n{name}\n")
    with TemporaryDirectory() as scratch, chdir(scratch):
        print_table((PARTS | PUBLIC)[name](options))
