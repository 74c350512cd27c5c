"""The structs and class domains that a file defines or imports."""

import os
from pathlib import Path

from mnistlab.data import limits
from mnistlab.data.formats.dsdl.documents import SUFFIXES, as_list, read_document
from mnistlab.errors import InputError

Definitions = dict[str, dict]


def definitions_in(
    path: Path, document: object, encoding: str | None, imported: list[Path], importers: tuple[Path, ...] = ()
) -> Definitions:
    """A later definition replaces an earlier. Each file that is imported is added to `imported`."""
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no DSDL definitions\nCheck the $import that names it.")
    definitions: Definitions = {}
    for name in as_list(document.get("$import")):
        file = _find_import(path, name)
        if file in (chain := (*importers, path)):
            cycle = " > ".join(link.name for link in (*chain, file))
            raise InputError(f"{path} is in an import cycle: {cycle}\nRemove one of these imports.")
        imported.append(file)
        if len(imported) > limits.YAML_IMPORTS:
            raise InputError(
                f"{chain[0]} makes more than the limit of {limits.YAML_IMPORTS} imports\nMerge some."
            )
        definitions |= definitions_in(file, read_document(file, encoding), encoding, imported, chain)
    for section in (document, document.get("defs")):
        if isinstance(section, dict):
            definitions |= {
                str(name): body for name, body in section.items() if isinstance(body, dict) and "$def" in body
            }
    return definitions


def _find_import(path: Path, name: str) -> Path:
    library = [Path(folder) for folder in os.environ.get("DSDL_LIBRARY_PATH", "").split(os.pathsep) if folder]
    for folder in (path.parent, *library):
        for suffix in (*SUFFIXES, ""):
            if (file := folder / (name + suffix)).is_file():
                return file.resolve()
    raise InputError(
        f"{path} imports '{name}', but {name}.yaml is not found\n"
        "Correct the path, which starts from this file's folder, or set DSDL_LIBRARY_PATH."
    )
