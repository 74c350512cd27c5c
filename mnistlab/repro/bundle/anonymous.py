"""Taking the author out of a run, for blind review."""

import getpass
import hashlib
import io
import logging
import re
import socket
import subprocess
import tokenize
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from mnistlab.config.tree import updated
from mnistlab.data.catalog import BUILTINS
from mnistlab.records.receipt import DataFacts, Evaluation, Receipt, ScriptContext
from mnistlab.records.script import COPIES, DirectoryState
from mnistlab.records.sources import checksum

log = logging.getLogger(__name__)

STAND_IN = "anonymous"
NOBODY = {"", "/", "root", "user", "admin", "runner", "ubuntu", "localhost"}  # common words that name no one
NAMES_CODE = ("_target_", "init")  # values that select code, which a changed word would break


class Identity:
    """The words that give this user away."""

    def __init__(self) -> None:
        host = socket.gethostname()
        words = {str(Path.home()), Path.home().name, host, host.split(".")[0], *_git_identity()}
        with suppress(OSError, KeyError):  # a container's user may have no name
            words.add(getpass.getuser())
        longest_first = sorted(words - NOBODY, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(_as_word, longest_first)) or "(?!)", re.IGNORECASE)

    def hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in NAMES_CODE else self.hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hidden(item) for item in value]
        return self.pattern.sub(STAND_IN, value) if isinstance(value, str) else value

    def hidden_in_code(self, source: bytes) -> bytes:
        """In comments and strings only: a user called max must not lose `x.max()`."""
        tokens = list(tokenize.tokenize(io.BytesIO(source).readline))
        code = (tokenize.NAME, tokenize.NUMBER, tokenize.ENCODING)
        edited = [t if t.type in code else t._replace(string=self.hidden(t.string)) for t in tokens]
        return source if edited == tokens else cast(bytes, tokenize.untokenize(edited))


def _as_word(word: str) -> str:
    """Only Latin letters and digits make it part of a longer word: Chinese puts no space round a name."""
    return rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])" if word.isascii() else re.escape(word)


def _git_identity() -> list[str]:
    command = ["git", "config", "--get-regexp", r"^(user\.(name|email)|remote\..*\.(push)?url)$"]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=60).stdout.decode(errors="replace")
    except OSError:  # no git, so no remote
        return []
    values = [line.partition(" ")[2] for line in listing.splitlines()]
    # A remote's owner/name also appears in other forms of its address.
    return values + [m[1] for value in values if (m := re.search(r"([^/:]+/[^/:]+?)(\.git)?/?$", value))]


def anonymise(receipt: Receipt, home: Path) -> Receipt:
    """Edit the source saved in `home`, give the receipt that goes with it, and warn of what must stay."""
    identity = Identity()
    hidden = _hidden(receipt, home, identity)
    if _code(hidden) != _code(receipt):
        log.warning(
            "your name was taken out of the model's source or settings: check that the bundle verifies"
        )
    texts = {file.name: file.read_text("utf-8", "replace") for file in home.rglob("*.py")}
    texts["the class or module names"] = repr([(r.dataset.classes, [*r.sources]) for r in hidden.lineage()])
    for place, text in texts.items():
        if word := identity.pattern.search(text):
            log.warning("'%s' is still in %s, where changing it would change the run", word[0], place)
    return hidden


def _code(receipt: Receipt) -> list[object]:
    return [
        (each.sources, *map(each.config.get, ("model", "loss", "step", "script")))
        for each in receipt.lineage()
    ]


def _anonymize_script_files(receipt: Receipt, home: Path, identity: Identity) -> dict[str, Any]:
    """Edit the configuration files and the directory state in `home`, and return the receipt's new fields."""

    def hide_keys(values: dict[str, Any]) -> dict[str, Any]:
        return {identity.hidden(name): identity.hidden(value) for name, value in values.items()}

    inputs = dict(receipt.inputs)
    for name in receipt.context.config_files:
        content = (home / COPIES / inputs[name]).read_bytes()
        if b"\0" not in content:
            content = identity.hidden(content.decode(errors="surrogateescape")).encode(
                errors="surrogateescape"
            )
        inputs[name] = hashlib.sha256(content).hexdigest()
        (home / COPIES / inputs[name]).write_bytes(content)
    for digest in {*receipt.inputs.values()} - {*inputs.values()}:
        (home / COPIES / digest).unlink()
    DirectoryState.read(home).map_names(identity.hidden).write(home)
    context = identity.hidden(receipt.context.model_dump() | {"working_directory": None})
    return {
        "inputs": hide_keys(inputs),
        "outputs": identity.hidden(receipt.outputs),
        "dataset": DataFacts.of_inputs(inputs, receipt.outputs),
        "tensor_files": hide_keys(receipt.tensor_files),
        "evaluations": [Evaluation(**identity.hidden(each.model_dump())) for each in receipt.evaluations],
        "context": ScriptContext(**context),
    }


def _hidden(receipt: Receipt, home: Path, identity: Identity) -> Receipt:
    config, sources = receipt.config, {}
    for name in receipt.sources:
        file = home / "source" / name
        if file.suffix == ".py":
            file.write_bytes(identity.hidden_in_code(file.read_bytes()))
        sources[name] = checksum(file.read_bytes())
    environment = receipt.environment.model_copy(update={"git": None})  # a commit can be searched for
    config = updated(updated(config, "run.name", None), "run.tags", {})
    if receipt.script:
        fields = {"config": config | {"script": identity.hidden(config["script"])}}
        fields |= _anonymize_script_files(receipt, home, identity)
        return receipt.model_copy(update={"sources": sources, "environment": environment, **fields})
    if (source := config["dataset"]["source"]) not in BUILTINS:
        source = f"./{identity.hidden(Path(str(source)).name)}"
    parent = receipt.parent and receipt.parent.model_copy(
        update={"receipt": _hidden(receipt.parent.receipt, home / "parent", identity)}
    )
    changes = {
        "model": identity.hidden(config["model"]),
        "loss": identity.hidden(config["loss"]),
        "dataset.source": source,
        "dataset.image_root": None,
        "run.init_from": parent.receipt.run_id if parent and config["run"]["init_from"] else None,
    }
    changes |= {"step": identity.hidden(config["step"])} if config.get("step") else {}
    for key, value in changes.items():
        config = updated(config, key, value)
    return receipt.model_copy(
        update={"config": config, "sources": sources, "environment": environment, "parent": parent}
    )
