"""The mirrors file: one `DATASET FORMAT URL` a line, in order of preference."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from mnistlab.data.catalog import BUILTINS
from mnistlab.data.limits import MIB
from mnistlab.data.text import read_text
from mnistlab.errors import InputError, unknown
from mnistlab.files import shipped

WEB = ("http", "https")
FORMAT_SPELLINGS = {"bin": "binary", "cifar": "binary", "pickle": "python"}


@dataclass(frozen=True)
class Mirror:
    dataset: str
    format: str
    url: str

    def __str__(self) -> str:
        """A name that is safe to print: without the user, password and query, which may be secret."""
        url = urlsplit(self.url)
        return f"{url.netloc.rpartition('@')[2]}{url.path} ({self.format})"


def mirrors_file() -> Path:
    chosen = os.environ.get("MNISTLAB_MIRRORS")
    return Path(chosen).expanduser() if chosen else shipped("data_mirrors.txt")


def read_mirrors(path: Path) -> list[Mirror]:
    try:
        lines = read_text(path, MIB, "latin-1").splitlines()
    except OSError as error:
        raise InputError(
            f"the mirrors file {path} cannot be read: {error.strerror}\n"
            "Correct MNISTLAB_MIRRORS, or unset it."
        ) from error
    mirrors = []
    for number, line in enumerate(lines, 1):
        if fields := re.split(r"(?:^|\s)#", line)[0].strip().split(maxsplit=2):
            try:
                mirrors.append(_mirror(fields))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from error
    return mirrors


def _mirror(fields: list[str]) -> Mirror:
    # Messages never quote the URL, nor a field that might be a misplaced one.
    if len(fields) < 3 or ":" in fields[0] + fields[1]:
        raise InputError("expected DATASET FORMAT URL\nSeparate them with spaces, and start comments with #.")
    dataset, format, url = fields[0].lower(), fields[1].lower(), fields[2]
    format = FORMAT_SPELLINGS.get(format, format)
    downloadable = [name for name, builtin in BUILTINS.items() if builtin.formats]
    if dataset not in downloadable:
        raise unknown("dataset", dataset, downloadable)
    if format not in BUILTINS[dataset].formats:
        raise unknown(f"{dataset} format", format, BUILTINS[dataset].formats)
    try:
        parts = urlsplit(url)
        sound = parts.scheme == "file" or (parts.scheme in WEB and bool(parts.hostname) and parts.port != 0)
    except ValueError:
        sound = False
    if not sound:
        raise InputError("the URL is not valid\nStart it with https://, http:// or file://.")
    return Mirror(dataset, format, url)
