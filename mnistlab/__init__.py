"""Image-classification experiments that give the same bits on any CPU, and prove it."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# Set before any of these libraries is imported: by default they contact outside hosts.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: import_module("mnistlab.processes").end_openmp_threads())

if TYPE_CHECKING:
    from mnistlab.api.evaluate import evaluate as evaluate
    from mnistlab.api.evaluate import load_model as load_model
    from mnistlab.api.portable import portable as portable
    from mnistlab.api.resume import resume as resume
    from mnistlab.api.run import run as run
    from mnistlab.api.train import train as train
    from mnistlab.errors import InputError as InputError
    from mnistlab.errors import MnistlabError as MnistlabError
    from mnistlab.inference.export import export as export
    from mnistlab.inference.predict import predict as predict
    from mnistlab.inference.runner import QueueFull as QueueFull
    from mnistlab.inference.runner import Runner as Runner
    from mnistlab.records.listing import list_runs as list_runs
    from mnistlab.report.page import report as report
    from mnistlab.repro.bundle.pack import bundle as bundle
    from mnistlab.repro.compare import compare as compare
    from mnistlab.repro.verify import verify as verify
    from mnistlab.scripts.metrics import log as log
    from mnistlab.sweep.bundle import bundle_sweep as bundle_sweep
    from mnistlab.sweep.compare import compare_settings as compare_settings
    from mnistlab.sweep.run import run_sweep as run_sweep
    from mnistlab.tracking.sync import sync as sync
    from mnistlab.tracking.tracker import shared_tracker as shared_tracker

_HOMES = {
    "InputError": "errors",
    "MnistlabError": "errors",
    "export": "inference.export",
    "predict": "inference.predict",
    "QueueFull": "inference.runner",
    "Runner": "inference.runner",
    "bundle": "repro.bundle.pack",
    "compare": "repro.compare",
    "verify": "repro.verify",
    "train": "api.train",
    "list_runs": "records.listing",
    "report": "report.page",
    "resume": "api.resume",
    "run": "api.run",
    "log": "scripts.metrics",
    "portable": "api.portable",
    "shared_tracker": "tracking.tracker",
    "sync": "tracking.sync",
    "evaluate": "api.evaluate",
    "load_model": "api.evaluate",
    "bundle_sweep": "sweep.bundle",
    "compare_settings": "sweep.compare",
    "run_sweep": "sweep.run",
}

# A subpackage's first import binds its name here, which would hide the function `report`.
import_module("mnistlab.report")
del globals()["report"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `mnistlab --help` pays for none of it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mnistlab' has no attribute '{name}'")
    found = getattr(import_module(f"mnistlab.{_HOMES[name]}"), name)
    globals()[name] = found if isinstance(found, type) else import_module("mnistlab.arguments").checked(found)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
