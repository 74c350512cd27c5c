"""`experiment=finetune` against a plain script, on the folder given with --folder. It needs timm."""

import json
import sys

from benchmarks.measuring import run
from benchmarks.tables import Options, Rows, against

OURS = "mnistlab train timm/resnet18.a1_in1k {} experiment=finetune -m 1 model.input_size=96 --json"
SCRIPT = "benchmarks.peers.finetuning {}"


def against_script(options: Options) -> Rows:
    """One run each, as they take minutes."""
    if not options.folder:
        sys.exit("give a folder of images with --folder")
    yield ["", "mnistlab", "script", "ratio"]
    ours, theirs = (json.loads(run(each.format(options.folder)))["epochs"][0] for each in (OURS, SCRIPT))
    yield ["one epoch at 96 px, with evaluation", *against(ours["elapsed_s"], theirs["elapsed_s"])]
    yield ["test accuracy", *(f"{each['test_accuracy']:.4f}" for each in (ours, theirs)), None]
