"""What a bundle tells its reader: the claim, the command that checks it, and what that takes."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from mnistlab.config.tree import as_yaml
from mnistlab.files import write_text
from mnistlab.records.receipt import Receipt
from mnistlab.records.script import COPIES

README = """\
# A result that you can check

Claimed: {claim} after {steps:,} steps.

    dataset      {receipt.dataset.digest}
    fingerprint  {receipt.fingerprint}

With mnistlab {version} installed, this trains the model again and compares every step bit for bit:

    {command}

{remarks}
"""
GUARANTEES = {
    "portable": "The run is portable: it gives the same bits on any CPU.",
    "same-setup": "The run is native: it repeats only with the hardware and libraries in receipt.json.",
    "none": "The run has no guarantee: another may give other bits, even on the same machine.",
}
NEEDS = {
    "--trust-code": "Read source/ first. That code runs with your rights, and could forge its own verdict.",
    "--data PATH": "The data is not included: PATH is your copy of it.",
}


def check_command(name: str, needs: Sequence[str] = ()) -> str:
    return " ".join(["mnistlab verify-repro --run", shlex.quote(name), *needs])


def name_for_readers(bundle: Path, anonymous: bool) -> str:
    """The file's own name may tell who made it."""
    return "BUNDLE.zip" if anonymous else bundle.name


def write_readme(receipt: Receipt, home: Path, name: str, needs: list[str], files: list[str]) -> None:
    libraries = dict(receipt.environment.libraries)
    python, release = (libraries.pop(name, "unknown") for name in ("python", "mnistlab"))
    pins = [f"# For Python {python} and mnistlab {release}, which is not on PyPI"]
    pins += [f"{library}=={version.partition('+')[0]}" for library, version in libraries.items()]
    write_text(home / "requirements.txt", "\n".join(pins) + "\n")
    write_text(home / "config.yaml", as_yaml(receipt.config))
    accuracy = receipt.test_accuracy
    text = README.format(
        receipt=receipt,
        claim="these weights" if accuracy is None else f"test accuracy {accuracy:.4f}",
        steps=len(receipt.digests),
        version=release,
        command=check_command(name, needs),
        remarks="\n".join([GUARANTEES[receipt.guarantee], *(NEEDS[need] for need in needs)]),
    )
    members = {file: f"{COPIES}/{receipt.inputs[file]}" for file in files if file in receipt.inputs}
    if members:
        rows = "".join(f"    {member}  {file}\n" for file, member in members.items())
        text += f"\nThe files that the script read are stored under their digests:\n\n{rows}"
    write_text(home / "README.md", text)
