"""One Parquet file: its images, its other columns, and the class names that it records."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray
from pyarrow import types

from mnistlab.data import limits
from mnistlab.data.formats.streams import spool
from mnistlab.data.formats.tables.columns import choose_one, column_named, names_labels
from mnistlab.data.formats.tables.pixels import numbered_columns
from mnistlab.data.images.decode import Embedded
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

BATCH_ROWS = 256
PLAIN_TYPES = (
    *(types.is_integer, types.is_floating, types.is_boolean),
    *(types.is_string, types.is_large_string, types.is_dictionary),
)


class Shard:
    def __init__(self, path: Path, file: pyarrow.parquet.ParquetFile) -> None:
        self.path, self._file, self._schema = path, file, file.schema_arrow
        self.names: list[str] = self._schema.names
        self.rows: int = file.metadata.num_rows

    @cached_property
    def image_columns(self) -> list[list[str]]:
        """Each way to read images: a column of image files, one for each pixel, or one of pixel lists."""
        if encoded := [[field.name] for field in self._schema if _holds_files(field.type)]:
            return encoded
        if len(numbered := numbered_columns(dict(enumerate(self.names)))) >= 4:
            return [[self.names[place] for place in numbered]]
        lists = [field.name for field in self._schema if hasattr(field.type, "value_field")]
        return [[name] for name in lists if not names_labels(name)]

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        """By column, as the `datasets` library records them."""
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            features = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            return {
                name: _distinct([*map(str, feature["names"])])
                for name, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            }
        return {}

    def plain_columns(self) -> dict[str, list[Any]]:
        """The cells of those that could hold labels or splits."""
        pixels = {name for columns in self.image_columns for name in columns}
        fields = [field for field in self._schema if any(is_it(field.type) for is_it in PLAIN_TYPES)]
        names = [field.name for field in fields if field.name not in pixels]
        return self._file.read(names, use_threads=False).to_pydict() if names else {}

    def images(self, reading: Reading) -> NDArray | list[Embedded]:
        """They are kept on disk, so that no file has to fit in memory."""
        ends, shapes = [0], set()

        def pieces() -> Iterator[bytes]:
            for cells in self._batches(self._chosen(reading.image_column)):
                for row, cell in enumerate(cells, len(ends)):
                    if not isinstance(cell, bytes):
                        shapes.add((pixels := self._numbers(row, cell)).shape)
                        cell = pixels.tobytes()
                    ends.append(ends[-1] + len(cell))
                    yield cell
                limits.check_expansion(self.path, ends[-1] // (4 if shapes else 1))  # repeats are stored once
                reading.progress(f"reading {self.path.name}", len(ends) - 1, self.rows)

        store = spool(pieces())
        if len(ends) == 1 or len(shapes) > 1:
            cause = "lists of pixels of different lengths" if shapes else "no rows"
            raise InputError(f"{self.path} holds {cause}\nGive each row one image, and each list one length.")
        if shapes:
            return store.view(np.float32).reshape(len(ends) - 1, *shapes.pop())
        table, view = str(self.path), store.data
        return [Embedded(table, row, view, ends[row - 1], ends[row]) for row in range(1, len(ends))]

    def _chosen(self, wanted: str | None) -> list[str]:
        choices = self.image_columns
        if wanted:
            choices = [
                each for each in choices if self.names.index(each[0]) == column_named(wanted, self.names)
            ]
        if len(choices) != 1:
            raise choose_one(
                self.path, "does not say which column holds the images", self.names, "image_column"
            )
        return choices[0]

    def _batches(self, columns: list[str]) -> Iterator[list[Any]]:
        for batch in self._file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            if len(columns) > 1:
                yield [*zip(*(batch.column(name).to_pylist() for name in columns), strict=True)]
            elif types.is_struct((column := batch.column(0)).type):
                yield column.flatten()[column.type.get_field_index("bytes")].to_pylist()
            else:
                yield column.to_pylist()

    def _numbers(self, row: int, cell: Any) -> NDArray[np.float32]:
        with suppress(ValueError, TypeError):
            if cell is not None and (pixels := np.array(cell, np.float32)).size:
                return pixels
        cause = "the image is missing, or is only a path" if cell is None else "it holds no array of numbers"
        raise InputError(f"{self.path}, row {row}: {cause}\nExport the dataset with its images embedded.")


@contextmanager
def open_shard(path: Path) -> Iterator[Shard]:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.check_expansion(path, sum(group.total_byte_size for group in groups))
            limits.check_counts(path, file.metadata.num_rows)
            yield Shard(path, file)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # the system's, not pyarrow's
            raise
        raise InputError(
            f"{path} is not a readable Parquet file ({' '.join(str(error).split())[:200]})\n"
            "Download it again. A clone holds only pointers until `git lfs pull`."
        ) from error


def _holds_files(kind: pyarrow.DataType) -> bool:
    if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
        return types.is_null(kind) or _holds_files(kind)
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _distinct(names: list[str]) -> list[str]:
    """Two classes may have one name, as a crane is a bird and a machine."""
    firsts = {name: place for place, name in reversed([*enumerate(names)])}
    return [name if firsts[name] == place else f"{name} ({place})" for place, name in enumerate(names)]
