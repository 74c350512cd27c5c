"""Run the recipes in full, on seeds fixed beforehand, and print the table in docs/recipes.md.

python -m benchmarks.recipes [RECIPE[=DATASET] ...]
"""

import json
import statistics
import sys
import time
from tempfile import TemporaryDirectory

from benchmarks.measuring import run

SEEDS = {
    "singa_mlp": 3,
    "singa_cnn": 3,
    "dsdl": 1,
    "fast": 5,
    "best": 1,
    "vit": 3,
    "fashion": 1,
    "cifar": 1,
    "mouth": 3,
}
NEED_A_FOLDER = ("mouth",)


def row(recipe: str, dataset: str, folder: str) -> str:
    runs, seconds = [], []
    for seed in range(SEEDS[recipe]):
        began = time.perf_counter()
        command = f"mnistlab train experiment={recipe} {dataset and f'dataset={dataset}'} seed={seed} --json"
        runs.append(json.loads(run(command, folder)))
        seconds.append(time.perf_counter() - began)
    accuracies = [each["epochs"][-1]["test_accuracy"] for each in runs]
    each = f" ({', '.join(f'{accuracy:.4f}' for accuracy in accuracies)})" if len(runs) > 1 else ""
    cells = [f"`{recipe}`", f"{statistics.mean(accuracies):.4f}{each}", f"{statistics.median(seconds):.0f} s"]
    return f"| {' | '.join(cells)} | `{runs[0]['fingerprint'][:16]}` |"


if __name__ == "__main__":
    print("| recipe | test accuracy | whole command | fingerprint, seed 0 |\n| --- | --- | --: | --- |")
    with TemporaryDirectory() as scratch:
        for word in sys.argv[1:] or [recipe for recipe in SEEDS if recipe not in NEED_A_FOLDER]:
            name, _, path = word.partition("=")
            print(row(name, path, scratch), flush=True)
