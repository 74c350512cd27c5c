"""Packing a run into one file that anyone can check."""

import html
import shutil
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from mnistlab.api.active_run import load_data
from mnistlab.config.tree import updated
from mnistlab.credentials import Redactor
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError
from mnistlab.files import write_text
from mnistlab.records import trust
from mnistlab.records.folder import RunFolder, RunName, find_run
from mnistlab.records.receipt import Receipt
from mnistlab.records.redaction import list_redactions, redact_receipt
from mnistlab.records.script import COPIES
from mnistlab.records.sources import checksum
from mnistlab.records.stored_run import LOCATION, StoredRun
from mnistlab.report.page import render
from mnistlab.repro.bundle.anonymous import anonymise
from mnistlab.repro.bundle.archive import write_archive, zip_path
from mnistlab.repro.bundle.completeness import find_gaps
from mnistlab.repro.bundle.readme import check_command, name_for_readers, write_readme
from mnistlab.repro.bundle.script import pack_inputs
from mnistlab.repro.packed_dataset import pack
from mnistlab.training.tensors import write_tensors


@dataclass(frozen=True)
class Bundle:
    path: Path
    run_id: str | None
    fingerprint: str
    members: list[str]
    command: str  # the one that checks it
    needs: list[str]  # the options that this takes
    files: list[str]  # the source and the inputs that it holds, by their real names
    redacted: list[str]  # the options, keys, variables and files whose credentials it lacks
    warnings: list[str]  # why it may not be enough for a reader


def bundle(
    run: RunName,
    output: str | PathLike[str],
    *,
    with_data: bool = False,
    anonymous: bool = False,
    keep_credentials: bool = False,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> Bundle:
    """Write the zip file `output`. Images of your own go into it, or into its report, only `with_data`."""
    path = zip_path(output)
    (stored := StoredRun.read(find_run(run))).admit(trust_code)
    receipt = stored.receipt
    stored.require_saved_sources()
    trust.admit(receipt, True, LOCATION)  # as a reader will, who does not have this environment
    with TemporaryDirectory() as scratch:
        home = Path(scratch, "bundle")
        home.mkdir()
        _copy_model(stored, home)
        redactor, redacted, warnings = None if keep_credentials else Redactor(), list[str](), list[str]()
        if redactor:
            receipt = _redact_sources(redact_receipt(receipt, redactor), home, redactor, redacted)
        if receipt.script:
            packed = pack_inputs(stored, receipt, home, with_data, redactor)
            receipt, has_data = packed.receipt, not packed.omitted
            redacted += packed.redacted
        redacted = list(dict.fromkeys([*list_redactions(receipt), *redacted]))
        if anonymous:
            receipt = anonymise(receipt, home)
        receipt.write(home / "receipt.json")
        files = [name for each in receipt.lineage() for name in each.sources]
        if receipt.script:
            files += [name for name, digest in receipt.inputs.items() if (home / COPIES / digest).is_file()]
            warnings = find_gaps(replace(packed, receipt=receipt), home, progress)
        else:
            sources = [each.config["dataset"]["source"] for each in receipt.lineage()]
            has_data = with_data or all(source in BUILTINS for source in sources)
            shown = _staged(stored, receipt, home, Path(scratch, "run")) if anonymous else stored.folder
            page = render([shown], pictures=has_data, trust_code=trust_code)
            # The report had to load the data under its real name.
            old, new = (html.escape(_data_name(each)) for each in (stored.receipt, receipt))
            page = page.replace(f"…/{old}", f"…/{new}")
            write_text(home / "report.html", redactor.redact_known(page) if redactor else page)
            if with_data:
                _copy_data(stored, home, progress)
        needs = ["--trust-code"] * trust.needs_code(receipt) + ["--data PATH"] * (not has_data)
        write_readme(receipt, home, name_for_readers(path, anonymous), needs, files)
        members = write_archive(home, path)
    command = check_command(str(path), needs)
    return Bundle(
        path.absolute(),
        receipt.run_id,
        receipt.fingerprint,
        members,
        command,
        needs,
        files,
        redacted,
        warnings,
    )


def _redact_sources(receipt: Receipt, home: Path, redactor: Redactor, redacted: list[str]) -> Receipt:
    """Redact the source in `home`, add the changed names to `redacted`, and return the matching receipt."""
    sources = dict(receipt.sources)
    for name in (name for name in sources if name.endswith(".py")):
        content = (path := home / "source" / name).read_bytes()
        if (clean := redactor.redact_file(name, content)) != content:
            path.write_bytes(clean)
            sources[name] = checksum(clean)
            redacted.append(name)
    parent = receipt.parent and receipt.parent.model_copy(
        update={"receipt": _redact_sources(receipt.parent.receipt, home / "parent", redactor, redacted)}
    )
    return receipt.model_copy(update={"sources": sources, "parent": parent})


def _data_name(receipt: Receipt) -> str:
    return Path(str(receipt.config["dataset"]["source"])).name


def _copy_model(stored: StoredRun, home: Path) -> None:
    if stored.receipt.weights:
        write_tensors(home / "weights.safetensors", stored.weights().tensors)
    if stored.receipt.best_weights:
        write_tensors(home / "best.safetensors", stored.weights(best=True).tensors)
    for depth, each in enumerate(stored.receipt.lineage()):
        for name in each.sources:
            member = Path(*["parent"] * depth, "source", name)
            (home / member).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(stored.folder.path / member, home / member)


def _copy_data(stored: StoredRun, home: Path, progress: Progress | None) -> None:
    for each in {each.setup.dataset.digest: each for each in reversed(stored.lineage())}.values():
        data = load_data(each.spec.config, progress)
        if data.digest != each.setup.dataset.digest:
            raise InputError(
                f"{data.name} has changed since run {each.setup.run_id}\nRestore it, or train again"
            )
        pack(data, home)


def _staged(stored: StoredRun, receipt: Receipt, home: Path, path: Path) -> RunFolder:
    """The anonymous run as a folder to report on. It still knows where the data lies."""
    shutil.copytree(home, path)
    for name in ("metrics.jsonl", "layers.jsonl"):
        if (stored.folder / name).is_file():
            shutil.copyfile(stored.folder / name, path / name)
    data, config = stored.spec.config.dataset, receipt.config
    for key, place in zip(LOCATION, (data.source, data.image_root), strict=True):
        if place and place not in BUILTINS:  # the report shows only the last part of an absolute path
            config = updated(config, key, str(Path(place).expanduser().absolute()))
    (located := receipt.model_copy(update={"config": config})).write(path / "receipt.json")
    summary = replace(
        stored.folder.summary(), model=str(config["model"]["name"]), dataset=_data_name(receipt)
    )
    seal, folder = trust.seal(located) if stored.own else None, RunFolder(path)
    folder.write(replace(summary, name=None, tags={}, seal=seal))
    return folder
