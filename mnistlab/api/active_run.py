"""From a spec to a trainer, and from a trainer to a receipt. Training, scoring and replay share this."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mnistlab import numerics
from mnistlab.config.compose import RunSpec
from mnistlab.config.schema import Config
from mnistlab.data.dataset import Dataset
from mnistlab.data.load import load_configured
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError
from mnistlab.records.environment import environment
from mnistlab.records.receipt import FORMAT, TIMINGS, DataFacts, Parent, Receipt, Setup
from mnistlab.records.sources import Sources, find_sources
from mnistlab.records.stored_run import StoredRun
from mnistlab.training.tensors import content_digest

if TYPE_CHECKING:
    from mnistlab.training.trainer import Trainer


@dataclass
class ActiveRun:
    """A run that is built and in memory."""

    trainer: Trainer
    spec: RunSpec
    sources: Sources

    def setup(self, run_id: str | None = None, parent: Parent | None = None) -> Setup:
        """Call it once the state is what training starts from."""
        trainer, dataset = self.trainer, self.trainer.dataset
        prepare = trainer.batches.prepare
        legacy = self.spec.legacy
        distributions = {} if legacy else self.sources.distributions()
        gpu = trainer.config.device.id if trainer.config.device.name == "cuda" else None
        return Setup(
            format=1 if legacy else FORMAT,
            run_id=run_id,
            numerics_version=numerics.version_for(legacy),
            config=self.spec.stored,
            dataset=DataFacts(
                digest=dataset.digest,
                classes=list(dataset.classes),
                image_shape=list(dataset.train.images.shape[1:]),
                sizes={name: len(subset.rows) for name, subset in trainer.batches.splits.items()},
                codecs=dataset.codecs,
                input_size=list(prepare.size),
                mean=list(prepare.mean),
                std=list(prepare.std),
                pixel_range=dataset.pixel_range,
            ),
            sources=self.sources.hashes,
            # A replay runs no git: it may be in a stranger's folder, whose git config can run commands.
            environment=environment(trainer.engine.threads, distributions, git=run_id is not None, gpu=gpu),
            start=trainer.state.fingerprint(),
            parent=parent,
        )

    def start_from(self, donor: StoredRun) -> None:
        self.trainer.load_weights(
            donor.weights().state_dict_only(), donor.receipt.guarantee, donor.receipt.is_native
        )

    def receipt(self, setup: Setup) -> Receipt:
        trainer, history = self.trainer, self.trainer.history
        unfounded = setup.parent and setup.parent.receipt.guarantee == "none"
        return Receipt(
            **dict(setup),
            guarantee="none" if unfounded else trainer.engine.guarantee,
            engine=trainer.engine.name,
            native_because=trainer.engine.native_because or next(iter(trainer.engine.host_dependences), None),
            epochs=[{k: v for k, v in epoch.items() if k not in TIMINGS} for epoch in history.epochs],
            weights=content_digest(trainer.state.weights()),
            best_weights=trainer.best_weights,
            fingerprint=trainer.state.fingerprint(),
            digests=history.digests.tolist(),
        )


def load_data(config: Config, progress: Progress | None = None, reread: bool = False) -> Dataset:
    if (device := config.device).name != "cpu":  # before what may be a long download
        import torch

        if device.id >= (count := torch.get_device_module(device.name).device_count()):
            raise InputError(
                f"GPU {device.id} is missing: torch sees {count} of type {device.name}\nUse device=cpu"
            )
    return load_configured(config.dataset, progress, reread)


@contextmanager
def open_run(spec: RunSpec, dataset: Dataset) -> Iterator[ActiveRun]:
    from mnistlab.training.components import Code  # brings in torch
    from mnistlab.training.trainer import open_trainer

    sources = find_sources(spec.config.model_dump(by_alias=True), spec.roots)
    code = Code(sources.packages, sources.libraries, spec.legacy)
    with sources.importable(), open_trainer(spec.config, dataset, code) as trainer:
        yield ActiveRun(trainer, spec, sources)
