"""Redacting a run's records before they leave the machine. A run of 0.3.0 may have credentials in any."""

import json
from pathlib import Path

import yaml

from mnistlab.config.tree import as_yaml, flatten
from mnistlab.credentials import REDACTED, Redactor
from mnistlab.records.receipt import Receipt


def list_redactions(receipt: Receipt) -> list[str]:
    """Return the names of the options, keys, variables and files whose credentials `receipt` lacks."""
    names = [
        key for key, value in flatten(receipt.config).items() if isinstance(value, str) and REDACTED in value
    ]
    args = list(receipt.script.args) if receipt.script else []
    for index, (previous, argument) in enumerate(zip(["", *args], args, strict=False), 1):
        if REDACTED in argument:
            name, separator, _ = argument.partition("=")
            names.append(name if separator else previous if previous[:1] == "-" else f"argument {index}")
    return [*names, *receipt.context.redacted]


def redact_receipt(receipt: Receipt, redactor: Redactor) -> Receipt:
    parent = receipt.parent and receipt.parent.model_copy(
        update={"receipt": redact_receipt(receipt.parent.receipt, redactor)}
    )
    return receipt.model_copy(update={"config": redactor.redact_tree(receipt.config), "parent": parent})


def create_redacted_copy(path: Path, directory: Path, redactor: Redactor) -> Path:
    """Return `path`, a file of a run directory, or a redacted copy in `directory` if it has credentials."""
    if path.suffix not in (".json", ".yaml", ".py", ".txt"):
        return path
    content = path.read_bytes()
    if path.suffix in (".json", ".yaml"):
        document = json.loads(content) if path.suffix == ".json" else yaml.safe_load(content)
        if path.name == "receipt.json":  # whose other entries name files and digests
            receipt = Receipt.read(path)
            is_clean = (redacted_receipt := redact_receipt(receipt, redactor)) == receipt
            redacted = content if is_clean else redacted_receipt.text().encode()
        elif (tree := redactor.redact_tree(document)) != document:
            redacted = (json.dumps(tree, indent=2) if path.suffix == ".json" else as_yaml(tree)).encode()
        else:
            redacted = content
    else:
        redacted = redactor.redact_file(path.name, content)
    if redacted == content:
        return path
    (copy := directory / path.name).write_bytes(redacted)
    return copy
