"""Getting a built-in dataset: from the package, from a copy that is already here, or from a mirror."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from mnistlab.data import cache
from mnistlab.data.body import Body
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.contents import Contents
from mnistlab.data.download.mirrors import Mirror, mirrors_file, read_mirrors
from mnistlab.data.formats import cifar, idx, npz
from mnistlab.data.limits import MIB
from mnistlab.data.progress import Progress
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError, MnistlabError

SAMPLE = Path(__file__).parents[1] / "mnist-mini.npz"


def fetch(name: str, entry: Path, progress: Progress) -> Contents:
    """The first copy of `name` that matches its pinned hash. Downloads pass through `entry`'s folder."""
    if not BUILTINS[name].formats:
        return _verified(name, "npz", SAMPLE)
    for format, path in _local_copies(name):
        with suppress(InputError, OSError):  # anything at all may lie in the temporary folder
            return _verified(name, format, path)

    causes = []
    for mirror in read_mirrors(mirrors_file()):
        if mirror.dataset == name:
            with cache.scratch_folder(entry) as folder:
                try:
                    return _verified(name, mirror.format, _download(mirror, Path(folder), progress))
                except MnistlabError as error:
                    cause = str(error).splitlines()[0].replace(folder + os.sep, "")
                    causes.append((str(mirror), cause.replace(folder, "the download")))
    raise _unavailable(name, causes)


def _local_copies(name: str) -> Iterator[tuple[str, Path]]:
    """Where other tools' examples leave their downloads."""
    folder = Path(tempfile.gettempdir())
    if "npz" in BUILTINS[name].formats and (folder / f"{name}.npz").is_file():
        yield "npz", folder / f"{name}.npz"
    if "idx" in BUILTINS[name].formats and all((folder / file).is_file() for file in idx.MNIST_FILES):
        yield "idx", folder


def _download(mirror: Mirror, folder: Path, progress: Progress) -> Path:
    from mnistlab.data.download.transfer import download

    limit = BUILTINS[mirror.dataset].download_mib * MIB
    if mirror.format == "idx":
        url = urlsplit(mirror.url)
        for file in idx.MNIST_FILES:
            download(
                url._replace(path=f"{url.path.rstrip('/')}/{file}").geturl(), folder / file, limit, progress
            )
        return folder
    target = folder / f"{mirror.dataset}.{'npz' if mirror.format == 'npz' else 'tar.gz'}"
    download(mirror.url, target, limit, progress)
    return target


def _verified(name: str, format: str, path: Path) -> Contents:
    builtin = BUILTINS[name]
    if builtin.digest is None:
        if (found := cifar.archive_hash(path)) not in builtin.archives:
            expected = builtin.archives[builtin.formats.index(format)]
            raise InputError(f"{path} is not {name}: its SHA-256 is {found[:16]}, not {expected[:16]}")
        return cifar.read(path)
    if format == "idx":
        contents = idx.read(path, [path / file for file in idx.MNIST_FILES], Reading())
    else:
        contents = npz.read(path, Reading())
    if (found := Body.of(name, contents, Reading()).digest()) != builtin.digest:
        raise InputError(f"{path} is not {name}: its digest is {found[:16]}, not {builtin.digest[:16]}")
    return replace(contents, classes=builtin.classes)


def _unavailable(name: str, causes: list[tuple[str, str]]) -> MnistlabError:
    if causes:
        width = max(len(mirror) for mirror, _ in causes)
        tried = f"any of {len(causes)} mirrors" if len(causes) > 1 else "its one mirror"
        lines = [f"{name} could not be fetched from {tried}"]
        lines += [f"  {mirror:{width}}  {cause}" for mirror, cause in causes]
    else:
        lines = [f"{name} could not be fetched: {mirrors_file()} lists no mirror for it"]
    lines.append(
        "Give the path of a copy as DATASET, name other mirrors in MNISTLAB_MIRRORS, "
        "or try the built-in sample: mnistlab train cnn mnist-mini"
    )
    return MnistlabError("\n".join(lines))
