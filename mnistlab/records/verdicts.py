"""verification.json: a verdict, sealed together with the facts and the files that it was given for."""

import hashlib
import json
import os
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from mnistlab.config.groups import builtin_options, builtin_targets
from mnistlab.files import write_text
from mnistlab.records import trust

FILE = "verification.json"
RECORDS = ("receipt.json", "setup.json", "config.yaml", "metrics.jsonl")
WEIGHTS = ("weights.safetensors", "best.safetensors")

Json = dict[str, Any]


def labels(config: Json) -> Json:
    """What a listing calls a run with this config."""
    run, script = config["run"], config.get("script")
    return {
        "model": Path(str(script["file"])).name if script else str(config["model"]["name"]),
        "dataset": "" if script else Path(str(config["dataset"]["source"])).name or ".",
        "is_script": bool(script),
        "name": None if run["name"] is None else str(run["name"]),
        "tags": {str(key): str(value) for key, value in run["tags"].items()},
    }


def last_accuracy(epochs: list[Json]) -> float | None:
    return next((each["test_accuracy"] for each in reversed(epochs) if "test_accuracy" in each), None)


def facts(receipt: Json) -> Json:
    """The fields of a summary that a receipt decides."""
    epochs, config = receipt["epochs"], receipt["config"]
    trained = (
        {} if "script" in config else {"model": _model_name(config["model"]), "epochs": epochs[-1]["epoch"]}
    )
    return labels(config) | {
        **({"id": receipt["run_id"]} if receipt["run_id"] else {}),
        **trained,
        "status": "finished",
        "error": None,
        "guarantee": receipt["guarantee"],
        "test_accuracy": last_accuracy(epochs),
        "fingerprint": receipt["fingerprint"],
    }


def _model_name(model: Json) -> str:
    """No replay checks a name, so one built-in model could go by another's."""
    options = builtin_options("model")
    named = [option for option in options if option["name"] == model["name"]]
    if not named or model["_target_"] not in builtin_targets():
        return str(model["name"])

    def likeness(option: Json) -> tuple[bool, int]:
        alike = [key for key, value in option.items() if key != "name" and model.get(key) == value]
        return "_target_" in alike, len(alike)

    return str(max([*named, *options], key=likeness)["name"])


def snapshot(folder: Path) -> Json:
    """The files as they are before a check."""
    return {name: [_digest(folder, name), _stamp(folder, name)] for name in (*RECORDS, *WEIGHTS)}


def keep(folder: Path, result: Json, shown: Json, files: Json) -> None:
    document = {"format": 1, **result, "facts": shown, "files": files}
    document["seal"] = trust.signature(document, create=True)
    write_text(folder / FILE, json.dumps(document, indent=2) + "\n")


def valid_verdict(folder: Path, seal: str | None) -> Json:
    """This user's verdict with its facts, or nothing if a file that it was given for has changed since."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stored = json.loads((folder / FILE).read_bytes())
        if "seal" not in stored:
            return _from_before_seals(folder, stored, seal)
        mark, files = stored.pop("seal"), stored["files"].items()
        if mark and mark == trust.signature(stored) and all(_is_same(folder, n, *then) for n, then in files):
            return {**stored["facts"], "verdict": stored["verdict"]}
    return {}


def _from_before_seals(folder: Path, stored: Json, seal: str | None) -> Json:
    """A verdict of 0.2.0 or before stands if the run is this user's, and its receipt claims what it did."""
    receipt = each = json.loads((folder / "receipt.json").read_bytes())
    lineage = []
    while each:
        lineage.append((each["config"], each["sources"]))
        each = each["parent"] and each["parent"]["receipt"]
    shown = facts(receipt)
    then = {"run_id": "id", "claimed_fingerprint": "fingerprint", "claimed_accuracy": "test_accuracy"}
    if stored["verdict"] not in ("diverged", "cannot-check", "prefix-matches"):
        then |= {
            "fingerprint": "fingerprint",
            "recomputed_accuracy": "test_accuracy",
            "guarantee": "guarantee",
        }
    if seal and seal == trust.signature(lineage) and all(stored[a] == shown[b] for a, b in then.items()):
        return shown | {"verdict": stored["verdict"]}
    return {}


def _is_same(folder: Path, name: str, digest: str | None, stamp: list[int] | None) -> bool:
    """Weights are too large to read for every listing, unless they have been touched."""
    return (name in WEIGHTS and _stamp(folder, name) == stamp) or _digest(folder, name) == digest


def _digest(folder: Path, name: str) -> str | None:
    with suppress(FileNotFoundError), FileIO(f"{folder}/{name}") as file:
        digest = hashlib.sha256()
        while block := file.read(1 << 16):
            digest.update(block)
        return digest.hexdigest()
    return None


def _stamp(folder: Path, name: str) -> list[int] | None:
    with suppress(FileNotFoundError):
        status = os.stat(f"{folder}/{name}")  # noqa: PTH116  # pathlib would double the time
        return [status.st_size, status.st_mtime_ns]
    return None
