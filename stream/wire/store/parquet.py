"""Tables to Parquet and back. Only this module uses pyarrow, which takes 35 MB to import.

Arrays cross as buffers, because pyarrow's own conversions import pandas where it is installed.
"""

import io
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...columns.coded import Coded
from ...columns.memo import Memo, factorize
from ...columns.table import Array, Column, Held
from ...model.errors import KinestreamError
from ...model.rows import LATEST_NS
from ...model.text import valid_unicode
from .names import StoreFile
from .tables import FORMAT, NULL, StoreTable

T = TypeVar("T", bound=StoreTable)
_KEY = "kinestream"
_UNREADABLE: tuple[Any, ...] = OSError, ValueError, KeyError, IndexError, pa.ArrowException
_encoded = Memo[str, bytes](lambda text: valid_unicode(text).encode(), 1 << 13)
_shared = Memo[str, str](str, 1 << 13)  # equal texts become one object, as in a live stream


class DamagedError(KinestreamError):
    pass


class NewerFormatError(KinestreamError):
    pass


class RowGroup(msgspec.Struct, array_like=True):
    process: str
    start_ns: int
    first_end_ns: int
    end_ns: int
    rows: int


class Footer(msgspec.Struct, omit_defaults=True):
    """What a file says of itself. Only files of activities have the last two."""

    format: int
    table: str = ""
    id: str = ""
    groups: list[RowGroup] = []
    covers: dict[str, list[tuple[int, int]]] = {}  # by process: it lacks no activity of these times


class _Format(msgspec.Struct):
    format: int


def _field(name: str, column: Column) -> Any:
    if column.dtype is object:
        return pa.field(name, pa.dictionary(pa.int32(), pa.large_string()), nullable=False)
    return pa.field(name, pa.from_numpy_dtype(column.dtype), nullable=column.default == NULL)


def _bits(flags: Array) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _texts_to_arrow(column: Held, field: Any) -> Any:
    if isinstance(column, Coded) and len(column.texts) == 1:
        texts, index = column.texts.tolist(), column.codes.astype(np.uint32)
    else:
        texts, index = factorize(column)
    distinct: dict[bytes, int] = {}
    numbers = [distinct.setdefault(_encoded[text], len(distinct)) for text in texts]
    if len(distinct) < len(texts):
        index = np.array(numbers, np.uint32).take(index)
    offsets = np.cumsum([0, *map(len, distinct)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(distinct))]
    dictionary = pa.Array.from_buffers(pa.large_string(), len(distinct), buffers)
    buffers = [None, pa.py_buffer(index)]
    return pa.DictionaryArray.from_buffers(field.type, len(index), buffers, dictionary)


def _numbers_to_arrow(values: Array, field: Any) -> Any:
    size = len(values)
    data = _bits(values) if values.dtype == np.bool_ else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(
        field.type, size, [_bits(values != NULL) if field.nullable else None, data]
    )


def _from_arrow(chunk: Any, column: Column) -> Array:
    def unpacked(buffer: Any) -> Array:
        bits = np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little")
        return bits[chunk.offset :][: len(chunk)].view(np.bool_)

    validity, data = chunk.buffers()[:2]
    is_text = column.dtype is object
    stored = pa.dictionary(pa.int32(), pa.string()) if is_text else _field("", column).type
    if chunk.type != stored or (chunk.null_count and column.default != NULL):
        raise ValueError("a column has the wrong type")
    if column.dtype is np.bool_:
        return unpacked(data)
    dtype = np.dtype(np.int32 if is_text else column.dtype)
    values = np.frombuffer(data, dtype, len(chunk), chunk.offset * dtype.itemsize)
    if is_text:
        texts = [_shared[text] for text in chunk.dictionary.to_pylist()]
        return np.array(texts, object).take(values)
    return np.where(unpacked(validity), values, NULL) if chunk.null_count else values


class Encoder:
    """Makes the bytes of one file. Each table that is added becomes a row group."""

    def __init__(self, table: type[StoreTable]) -> None:
        self._table, self._output = table, io.BytesIO()
        columns = table.SCHEMA.items()
        self._schema = pa.schema(_field(name, column) for name, column in columns)
        texts = [name for name, column in columns if column.dtype is object]
        rising = [name for name, column in columns if column.dtype is np.int64]
        # BYTE_STREAM_SPLIT would save a little more, but DuckDB 1 cannot read it for integers.
        self._writer = pq.ParquetWriter(
            self._output,
            self._schema,
            compression="zstd",
            compression_level={name: 9 if name in texts else 1 for name in table.SCHEMA},
            use_dictionary=texts,
            column_encoding={
                name: "DELTA_BINARY_PACKED" for name in rising if name not in table.SCATTERED
            },
            write_statistics=["start_ns", "rank"],
            write_page_checksum=True,
            write_batch_size=1 << 14,
            store_schema=False,
        )

    def add(self, rows: StoreTable) -> bytes:
        columns = [
            _texts_to_arrow(rows.held(field.name), field)
            if column.dtype is object
            else _numbers_to_arrow(rows[field.name].astype(column.dtype, copy=False), field)
            for field, column in zip(self._schema, rows.SCHEMA.values(), strict=True)
        ]
        self._writer.write_table(pa.Table.from_arrays(columns, schema=self._schema), len(rows))
        return self._take()

    def finish(self, file_id: str, **more: Any) -> bytes:
        footer = Footer(FORMAT, self._table.FOLDER, file_id, **more)
        self._writer.add_key_value_metadata({_KEY: msgspec.json.encode(footer)})
        self._writer.close()
        return self._take()

    def _take(self) -> bytes:
        data = self._output.getvalue()
        self._output.seek(0)
        self._output.truncate()
        return data


class Decoder:
    """One open file. It raises FileNotFoundError if the file is gone, or one of our errors."""

    def __init__(self, file: StoreFile, table: type[StoreTable], source: Any = None) -> None:
        # Opened once, so that a file which is replaced meanwhile is still read whole.
        self._file, self._source = file, source or file.path.open("rb")
        try:
            texts = [name for name, column in table.SCHEMA.items() if column.dtype is object]
            metadata = pq.read_metadata(self._source)
            told = (metadata.metadata or {})[_KEY.encode()]
            if (version := msgspec.json.decode(told, type=_Format).format) > FORMAT:
                raise NewerFormatError(
                    f"{file.path} is in store format {version}, and this kinestream reads up to "
                    f"{FORMAT}; upgrade it"
                )
            self.footer = msgspec.json.decode(told, type=Footer)
            if (self.footer.table, self.footer.id) != (table.FOLDER, file.id):
                raise ValueError("it was written under another name")
            self._parquet = pq.ParquetFile(
                self._source,
                metadata=metadata,
                read_dictionary=texts,
                page_checksum_verification=True,
                pre_buffer=False,
            )
        except BaseException as error:
            self._source.close()
            if isinstance(error, (*_UNREADABLE, msgspec.DecodeError)):
                raise DamagedError(_reason(error)) from None
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._source.close()

    def read(
        self, table: type[T], groups: Iterable[int] | None = None, columns: Sequence[str] = ()
    ) -> T:
        names = list(columns or table.SCHEMA)
        try:
            lacking = set(table.LATER) - set(self._parquet.schema.names) if table.LATER else ()
            names = [name for name in names if name not in lacking]
            groups = range(self._parquet.num_row_groups) if groups is None else groups
            found = self._parquet.read_row_groups(list(groups), names, use_threads=False)
            if not found.num_rows:
                return table()
            parts = {
                name: [_from_arrow(chunk, table.SCHEMA[name]) for chunk in found[name].chunks]
                for name in names
            }
        except _UNREADABLE as error:
            raise DamagedError(_reason(error)) from None
        rows = table({name: np.concatenate(own) for name, own in parts.items()})
        for name in rows.columns.keys() & {"start_ns", "end_ns", "duration_ns"}:
            if rows[name].min() <= -LATEST_NS or rows[name].max() >= LATEST_NS:
                raise DamagedError("it holds a time that cannot be")
        return rows


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return "it is not a table of ours"
    return str(error).partition("\n")[0].partition(". ")[0][:200]
