"""Writing a bundle's zip file, and unpacking one that may be hostile."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path, PurePosixPath, PureWindowsPath

from mnistlab.data.limits import check_expansion
from mnistlab.errors import InputError
from mnistlab.files import replacing, require_writable

TRIALS = "trials"  # the folder in which a sweep's bundle holds those of its trials
MOST_MEMBERS = 10_000
MOST_BYTES = 16 << 30
METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile sets no bound on what the others expand to


def zip_path(output: str | PathLike[str]) -> Path:
    path = Path(output)
    if path.suffix.lower() != ".zip":
        raise InputError(f"the bundle cannot be written to {path}\nName a .zip file")
    require_writable(path)
    return path


def write_archive(folder: Path, path: Path) -> list[str]:
    """Members carry no time or owner."""
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name in names:
            member = zipfile.ZipInfo(name)
            member.compress_type, member.external_attr = zipfile.ZIP_DEFLATED, 0o100644 << 16
            member.file_size = (folder / name).stat().st_size
            with (folder / name).open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target)
    return names


def is_archive(path: Path) -> bool:
    """By content too: mail filters make people rename a zip file."""
    return path.is_file() and (path.suffix.lower() == ".zip" or zipfile.is_zipfile(path))


def unpack(path: Path, into: Path) -> Path:
    """The folder that holds the receipt: a bundle that was unpacked and zipped again has it further down."""
    _extract(path, into)
    receipts = [file for file in into.rglob("receipt.json") if file.is_file()]
    if len(receipts) == 1:
        return receipts[0].parent
    if receipts or _trials(path):
        raise InputError(
            f"{path} holds several runs, not one\nUnpack it, and give the folder to verify-repro"
        )
    raise InputError(f"{path} holds no receipt\nMake it with: mnistlab bundle RUN")


def unpack_trials(path: Path, into: Path) -> list[Path]:
    """The bundles in a sweep's bundle. Any other file has none."""
    if trials := _trials(path):
        _extract(path, into)
    return [into / name for name in trials]


def _trials(path: Path) -> list[str]:
    try:
        with _opened(path) as archive:
            return [name for name in archive.namelist() if PurePosixPath(name).match(f"{TRIALS}/[!.]*.zip")]
    except InputError:  # `unpack` will say what is wrong
        return []


def _extract(path: Path, into: Path) -> None:
    with _opened(path) as archive:
        _check(path, archive.infolist())
        archive.extractall(into, archive.infolist())


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():  # Windows PowerShell zips with backslashes
                member.filename = member.filename.replace("\\", "/")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} cannot be unpacked: {error}\nAsk for a new copy") from None


def _check(path: Path, members: list[zipfile.ZipInfo]) -> None:
    size = sum(member.file_size for member in members)
    if len(members) > MOST_MEMBERS or size > MOST_BYTES:
        raise InputError(f"{path} is past the limit of {MOST_MEMBERS:,} members or {MOST_BYTES >> 30} GiB")
    check_expansion(path, size)
    if len({member.filename for member in members}) < len(members):
        raise InputError(f"{path} has two members of one name")
    for member in members:
        name = PureWindowsPath(member.filename)  # which knows drives too
        if name.anchor or ".." in name.parts:
            raise InputError(f"{path} has a member outside the archive: {member.filename:.100}")
        if member.compress_type not in METHODS:
            raise InputError(f"{path} is compressed with a method other than deflate\nZip it again")
