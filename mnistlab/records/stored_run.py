"""The one way to open a stored run, and to build it again as far as it is trusted."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import all_suffixes
from pathlib import Path

from mnistlab import numerics
from mnistlab.config.compose import RunSpec
from mnistlab.data.dataset import Dataset
from mnistlab.errors import InputError
from mnistlab.records import trust
from mnistlab.records.folder import ROOT, RunFolder, RunName, find_run
from mnistlab.records.receipt import Receipt, Setup
from mnistlab.records.sources import checksum
from mnistlab.training import checkpoints
from mnistlab.training.checkpoints import Checkpoint, Weights
from mnistlab.training.events import Metrics
from mnistlab.training.tensors import content_digest

LOCATION = ("dataset.source", "dataset.image_root")
# What may be set anew for a stored run: where things are and how fast it goes.
ADJUSTABLE = ("device.threads", "trainer.graph", "run.verbosity", *LOCATION)


def require_model(folder: RunFolder) -> RunFolder:
    if (summary := folder.summary()).is_script:
        raise InputError(
            f"run {summary.id} is that of the script {summary.model}, so mnistlab holds no model of it\n"
            "Use the files that the script saved. Its curves are in: mnistlab ui"
        )
    return folder


@dataclass(frozen=True)
class StoredRun:
    """A run folder, an unpacked bundle or a receipt on its own. Build from it only after `admit`."""

    setup: Setup  # the whole receipt, if the run has finished
    home: Path | None = None  # holds its weights and saved source, and perhaps its data
    is_folder: bool = False  # whether the home is a run folder
    own: bool = False  # whether it has this user's seal

    @classmethod
    def open(cls, name: RunName, trust_code: bool = False, finished: bool = True) -> StoredRun:
        """For its model."""
        run = cls.read(require_model(find_run(name)), finished)
        run.admit(trust_code)
        return run

    @classmethod
    def read(cls, folder: RunFolder, finished: bool = True) -> StoredRun:
        """Only to look at it, which takes no trust."""
        setup = (
            Receipt.read(folder.finished() / "receipt.json")
            if finished
            else Setup.read(folder / "setup.json")
        )
        return cls(setup, folder.path, is_folder=True, own=trust.is_own(setup, folder.summary().seal))

    def admit(self, trust_code: bool, replaced: Collection[str] = ()) -> None:
        """Refuse what may not be run. `replaced` keys go unused."""
        if not self.own:
            trust.admit(self.setup, trust_code, replaced)
        if self.home and not trust_code:
            self.require_saved_sources()

    @property
    def spec(self) -> RunSpec:
        roots = [self.home / "source"] if self.home else []
        return RunSpec(self.setup.config, roots, self.own, self.setup.legacy)

    @property
    def receipt(self) -> Receipt:
        assert isinstance(self.setup, Receipt)
        return self.setup

    @property
    def folder(self) -> RunFolder:
        assert self.home
        return RunFolder(self.home)

    @property
    def working_folder(self) -> Path | None:
        """The one that it was started in, if it is this user's and still lies there."""
        is_in_place = self.own and self.home and self.home.parent.name == ROOT.name
        return self.folder.path.parents[1] if is_in_place else None

    @property
    def parent(self) -> StoredRun | None:
        """A run's seal covers its ancestors too."""
        parent = self.setup.parent
        return StoredRun(parent.receipt, self.home and self.home / "parent", own=self.own) if parent else None

    def lineage(self) -> list[StoredRun]:
        return [self, *(parent.lineage() if (parent := self.parent) else [])]

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The newest that is whole."""
        return checkpoints.newest(self.folder / "checkpoints")

    @property
    def native_threads(self) -> int | None:
        """The thread count that it must go on with, if it has gone native."""
        midway = self.checkpoint and self.checkpoint.extras["native_because"]
        native = (
            midway
            or self.folder.summary().guarantee in ("same-setup", "none")
            or self.spec.config.native_because
        )
        return self.setup.environment.threads if native else None

    def weights(self, best: bool = False) -> Weights:
        """Checked against the receipt."""
        expected = self.receipt.best_weights if best else self.receipt.weights
        if expected is None:
            raise InputError(f"run {self.setup.run_id} had no validation split, so it has no best weights")
        weights = Weights.read(path := self.folder / ("best.safetensors" if best else "weights.safetensors"))
        if content_digest(weights.tensors) != expected:
            raise InputError(f"{path} has changed: it is not what the receipt records")
        # Only a legacy run's checkpoints have its loss's parameters.
        last = self.checkpoint if self.setup.legacy and trust.needs_code(self.setup) else None
        if last and last.history.step == self.epoch(best)["step"]:
            weights.buffers.update(
                {k: array for k, array in last.tensors.items() if k.startswith("criterion/")}
            )
        return weights

    def epoch(self, best: bool) -> Metrics:
        """That of the best weights, or of the final ones."""
        return (best and self.receipt.best_epoch) or self.receipt.epochs[-1]

    def require_numerics(self) -> None:
        for each in self.setup.lineage():
            if each.numerics_version != (known := numerics.version_for(each.legacy)):
                raise InputError(
                    f"the run used numerics version {each.numerics_version}, not {known}\n"
                    f"Use the mnistlab that made it: {each.environment.libraries.get('mnistlab')}"
                )

    def require_data(self, data: Dataset) -> None:
        if (data.digest, list(data.classes)) != (self.setup.dataset.digest, self.setup.dataset.classes):
            raise InputError(
                f"the data has changed since run {self.setup.run_id}: {data.name} has other content now\n"
                "If the original lies elsewhere, pass dataset.source=PATH"
            )

    def require_saved_sources(self) -> None:
        """A seal vouches for hashes, so what would be imported must be the code with those, and no more."""
        for run in self.lineage():
            root, hashed = run.folder / "source", run.setup.sources
            files = [
                file
                for file in root.rglob("*")
                if file.name.endswith((*all_suffixes(), ".pt")) and file.is_file()
            ]
            saved = {file.relative_to(root).as_posix(): checksum(file.read_bytes()) for file in files}
            if names := [name for name in saved | hashed if saved.get(name) != hashed.get(name)]:
                raise InputError(
                    f"the saved source has changed since run {run.setup.run_id}: {', '.join(names)}\n"
                    f"Restore {root}, or read it and pass --trust-code"
                )

    def edited_sources(self, roots: list[Path]) -> list[str]:
        """Its modules whose first copy under `roots` is no longer what it hashed."""
        hashed = self.setup.sources
        copies = {name: [root / name for root in roots if (root / name).is_file()] for name in hashed}
        return [
            name
            for name, found in copies.items()
            if found and checksum(found[0].read_bytes()) != hashed[name]
        ]

    def edited_in_working_copy(self) -> list[str]:
        roots = [*map(Path, self.folder.summary().source_roots)]
        return self.edited_sources(roots if self.setup.script else [Path.cwd(), *roots])
