"""One set's file as its classes and its labelled image files."""

from collections.abc import Iterator
from pathlib import Path

from mnistlab.data.contents import Part
from mnistlab.data.formats.dsdl.definitions import definitions_in
from mnistlab.data.formats.dsdl.documents import SUFFIXES, as_list, read_document, required
from mnistlab.data.formats.dsdl.domain import read_domain
from mnistlab.data.formats.dsdl.structs import image_and_label
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError


def read_set(path: Path, reading: Reading, sources: list[Path]) -> tuple[list[str], Part]:
    """Each file and folder that is read is added to `sources`."""
    document = read_document(path, encoding := reading.text_encoding)
    if not isinstance(document, dict) or "data" not in document:
        raise InputError(
            f"{path} is not a DSDL dataset: it has no 'data'\nGive the file that lists the samples."
        )
    imported: list[Path] = []
    definitions = definitions_in(path, document, encoding, imported)
    sources += [path, *imported]
    data = required(path, document, "data", dict)
    image, label = image_and_label(path, required(path, data, "sample-type", str), definitions)
    domain = read_domain(path, label.arguments.get("dom", ""), definitions)

    samples = []
    for file, listed in _sample_lists(path, data, encoding, sources):
        for number, sample in enumerate(listed, 1):
            try:
                name = str(image.of(sample)).replace("\\", "/")
                samples.append((name, domain.label(label.of(sample))))
            except InputError as error:
                raise InputError(f"{file}, sample {number}: {error}") from error
    if not samples:
        raise InputError(f"{path} lists no samples\nAdd them under data.samples.")
    root = _image_root(path, [name for name, _ in samples[:20]], reading.image_root)
    return list(domain.index), Part(
        str(path), [str(root / name) for name, _ in samples], [n for _, n in samples]
    )


def _sample_lists(
    path: Path, data: dict, encoding: str | None, sources: list[Path]
) -> Iterator[tuple[Path, list]]:
    for name in as_list(data.get("sample-path")) or ["local"]:
        if name in ("local", "$local"):
            yield path, required(path, data, "samples", list)
            continue
        place = path.parent / name
        if not place.exists():
            raise InputError(f"{path} has the sample-path {place}, which does not exist\nCorrect the path.")
        files = [place]
        if place.is_dir():
            sources.append(place)
            files = [
                file for file in sorted(place.glob("[!.]*")) if file.suffix.lower() in (*SUFFIXES, ".json")
            ]
        for file in files:
            sources.append(file)
            yield file, required(file, read_document(file, encoding), "samples", list)


def _image_root(path: Path, some_images: list[str], chosen: str | None) -> Path:
    nearby = [root for folder in path.parents[:3] for root in (folder / "original", folder)]
    roots = [Path(chosen)] if chosen else nearby
    for root in roots:
        if any((root / name).is_file() for name in some_images):
            return root
    raise InputError(
        f"{path} lists {some_images[0]}, which is not in {chosen or 'any folder near it'}\n"
        "Set dataset.image_root to the folder that such paths start from."
    )
