"""Reading text files as editors and spreadsheets save them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from mnistlab.data.limits import MIB
from mnistlab.errors import InputError

if TYPE_CHECKING:
    from yaml import MarkedYAMLError


def read_text(path: Path, limit_bytes: int, encoding: str | None = None) -> str:
    """Unicode announces itself. Other encodings cannot be told apart, so such a file needs `encoding`."""
    if path.stat().st_size > limit_bytes:
        raise InputError(
            f"{path} is past the limit of {limit_bytes // MIB:,} MiB for a file of its kind\n"
            "Check that it is the right file. Large datasets fit in an .npz file or an image folder."
        )
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        if encoding is None:
            raise InputError(
                f"{path} is not UTF-8 or UTF-16, and its encoding cannot be told\n"
                "Save it as UTF-8, or name a dataset's: dataset.encoding=cp1252 (Western), gbk, shift_jis..."
            ) from None
    try:
        return data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} is not {encoding} text: {error}\nCorrect dataset.encoding.") from None


def yaml_problem(path: Path, error: MarkedYAMLError) -> str:
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    return f"{path}{line}: {error.problem}"
