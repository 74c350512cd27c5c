"""The batch that each step sees, and how its images are prepared. Both follow from the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mnistlab.config.schema import Config
from mnistlab.data.augmenting import draw_shifts, draw_warps, mixed
from mnistlab.data.dataset import Dataset, Split, channel_statistics, stratified_fold, stratified_split
from mnistlab.data.pixels import resize
from mnistlab.errors import InputError
from mnistlab.numerics.kernels.augment import augment
from mnistlab.numerics.kernels.standardise import standardise
from mnistlab.numerics.kernels.strided import flat
from mnistlab.numerics.kernels.warp import warp
from mnistlab.numerics.runtime.buffers import Array, Shape, empty
from mnistlab.numerics.streams import Stream

SAMPLE_IMAGES = 1000
SAMPLE_BYTES = 1 << 26
EARLY_STOPPING_SHARE = 0.1  # held out when early stopping needs a validation split and there is none


def training_sample(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Enough images to measure a style or calibrate a model on, and always the same ones."""
    count = max(1, min(SAMPLE_IMAGES, SAMPLE_BYTES // images[0].size))
    return images[np.sort(Stream(0, "shuffle", 0).permutation(len(images))[:count])]


@dataclass(frozen=True)
class Preparation:
    """Resizing to the model's input, then (pixel / 255 - mean) / std for each channel."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @cached_property
    def scale_and_shift(self) -> list[Array]:
        mean, std = np.array(self.mean), np.array(self.std)
        return [
            np.tile(each.astype(np.float32), self.size[0] * self.size[1])
            for each in (1 / (255 * std), -mean / std)
        ]

    def __call__(
        self, images: NDArray[np.uint8], rows: NDArray[np.int64] | None = None, out: Array | None = None
    ) -> Array:
        if images.shape[1:3] != self.size:
            images, rows = resize(images if rows is None else images[rows], self.size), None
        rows = np.arange(len(images)) if rows is None else rows
        out = empty((len(rows), len(self.mean), *self.size)) if out is None else out
        scale, shift = self.scale_and_shift
        standardise(images.reshape(len(images), -1), rows, scale, shift, flat(out))
        return out


class Selection(NamedTuple):
    """A batch that is not prepared yet: `images[rows]`, with its labels."""

    images: NDArray[np.uint8]
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    partners: NDArray[np.int64] | None = None  # the labels of the images that these were mixed with
    share: float = 1.0  # of each image that is its own

    def showing(self, images: NDArray[np.uint8]) -> Selection:
        return self._replace(images=images, rows=np.arange(len(images)))


class Batch:
    """Its images are prepared on first use, so that a step can queue that work with its own."""

    def __init__(self, selection: Selection, prepare: Preparation, number: int = 0) -> None:
        self._selection, self.prepare, self.labels = selection, prepare, selection.labels
        self.number = number  # of its step, from 1
        self.mixture = selection.partners, selection.share

    @cached_property
    def images(self) -> Array:
        return self.prepare(self._selection.images, self._selection.rows)

    @property
    def shape(self) -> Shape:
        return len(self.labels), len(self.prepare.mean), *self.prepare.size

    def write_images(self, out: Array) -> None:
        self.prepare(self._selection.images, self._selection.rows, out)

    def pixels(self) -> NDArray[np.uint8]:
        """At the model's size, for a GPU to standardise."""
        return resize(self._selection.images[self._selection.rows], self.prepare.size)

    def part(self, span: slice) -> Batch:
        images, rows, labels, partners, share = self._selection
        partners = None if partners is None else partners[span]
        return Batch(Selection(images, rows[span], labels[span], partners, share), self.prepare, self.number)


class Subset(NamedTuple):
    """Rows of a split. Holding some out copies no pixels."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    rows: NDArray[np.int64]

    @classmethod
    def of(cls, split: Split, rows: NDArray[np.int64] | None = None) -> Subset:
        chosen = np.arange(len(split.labels)) if rows is None else np.ascontiguousarray(rows, np.int64)
        return cls(np.asarray(split.images), np.asarray(split.labels), chosen)


class Batches:
    def __init__(
        self, dataset: Dataset, config: Config, size: tuple[int, int], smallest_batch: int = 1
    ) -> None:
        self._config, self._classes, settings = config, len(dataset.classes), config.dataset
        self.splits = {"train": Subset.of(dataset.train)}
        if dataset.test is not None:
            self.splits["test"] = Subset.of(dataset.test)
        mean, std = dataset.mean, dataset.std
        if dataset.validation is not None:
            if settings.validation or settings.folds:
                advice = "leave out dataset.folds" if settings.folds else "leave dataset.validation at 0"
                raise InputError(f"the dataset has its own validation split, so {advice}")
            self.splits["validation"] = Subset.of(dataset.validation)
        elif share := _held_out(config):
            if settings.folds:
                kept, held = stratified_fold(
                    dataset.train.labels, settings.folds, settings.fold, settings.split_seed
                )
            else:
                kept, held = stratified_split(dataset.train.labels, share, settings.split_seed)
            if not (len(kept) and len(held)):
                raise InputError(
                    f"{len(dataset.train.labels)} images are too few to hold out a share of {share:g}"
                )
            self.splits |= {
                "train": Subset.of(dataset.train, kept),
                "validation": Subset.of(dataset.train, held),
            }
            mean, std = channel_statistics(dataset.train.images, kept)
        self.prepare = Preparation(
            size, _per_channel("mean", settings.mean, mean), _per_channel("std", settings.std, std)
        )

        self.augments = bool(config.augment.crop or config.augment.flip or config.augment.cutout)
        count = len(self.splits["train"].rows)
        # Batch norm cannot train on one image, so a last batch that small joins the one before it.
        self._edges = [*range(0, max(1, count - smallest_batch + 1), config.trainer.batch_size), count]
        self.steps_per_epoch = len(self._edges) - 1

    def class_weights(self) -> list[float]:
        """Inversely as each class is frequent in the training split, and 1 for one that is absent."""
        _, labels, rows = self.splits["train"]
        counts = np.bincount(labels[rows], minlength=self._classes).tolist()
        even = len(rows) / sum(map(bool, counts))
        return [even / count if count else 1.0 for count in counts]

    def training(self, step: int) -> Iterator[Batch]:
        """The batches from `step`, counted from 0, to the end of its epoch."""
        return (
            Batch(each, self.prepare, number) for number, each in enumerate(self.selections(step), step + 1)
        )

    def selections(self, step: int) -> Iterator[Selection]:
        epoch, first = divmod(step, self.steps_per_epoch)
        images, labels, order = self.splits["train"]
        seed, settings = self._config.seed, self._config.augment
        order = order[Stream(seed, "shuffle", epoch).permutation(len(order))]
        if self._config.trainer.sampling == "balanced":
            order = _balanced(order, labels, Stream(seed, "balance", epoch))
        if self.augments:
            shifts = draw_shifts(settings, Stream(seed, "augment", epoch), len(order), images.shape[1:3])
        warps = (settings.rotate, *settings.area, settings.aspect) != (0, 1, 1, 1)
        for done, (start, end) in enumerate(pairwise(self._edges[first:]), step):
            chosen = Selection(images, rows := order[start:end], labels[rows])
            if warps:
                maps = draw_warps(settings, Stream(seed, "warp", done), len(rows), images.shape[1:3])
                chosen = chosen.showing(warp(images[rows], maps))
            if self.augments:
                chosen = chosen.showing(
                    augment(chosen.images, chosen.rows, shifts[start:end], settings.cutout)
                )
            if settings.mixup or settings.cutmix:
                pixels, share = mixed(chosen.images[chosen.rows], settings, Stream(seed, "mix", done))
                chosen = chosen.showing(pixels)._replace(partners=chosen.labels[::-1].copy(), share=share)
            yield chosen

    def evaluation(self, subset: Subset) -> Iterator[Batch]:
        size = self._config.trainer.eval_batch_size
        for first in range(0, len(subset.rows), size):
            rows = subset.rows[first : first + size]
            yield Batch(Selection(subset.images, rows, subset.labels[rows]), self.prepare)


def _held_out(config: Config) -> float:
    if config.dataset.folds:
        return 1 / config.dataset.folds
    return config.dataset.validation or (EARLY_STOPPING_SHARE if config.trainer.patience else 0)


def _balanced(rows: NDArray[np.int64], labels: NDArray[np.int64], stream: Stream) -> NDArray[np.int64]:
    """As many rows, with the classes taking turns. Each repeats a row only once it has used them all."""
    by_class = rows[np.argsort(labels[rows], kind="stable")]
    counts = np.unique(labels[rows], return_counts=True)[1]
    rounds, turns = np.divmod(np.arange(len(rows)), len(counts))
    classes = stream.permutation(len(counts))[turns]
    in_turns = by_class[(np.cumsum(counts) - counts)[classes] + rounds % counts[classes]]
    return in_turns[stream.permutation(len(rows))]


def _per_channel(
    name: str, given: tuple[float, ...] | None, measured: tuple[float, ...]
) -> tuple[float, ...]:
    if given is not None and len(given) not in (1, len(measured)):
        raise InputError(
            f"dataset.{name} has {len(given)} values, and the images have {len(measured)} channels"
        )
    return measured if given is None else given * (len(measured) // len(given))
