"""Stores that were uploaded. Only the parts of a file that an answer needs are fetched."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pyarrow import fs

from ...stream.model.errors import KinestreamError
from ...stream.wire.store.bucket import open_s3, s3_reason
from ...stream.wire.store.names import STORE_FOLDER, StoreFile, file_named
from ...stream.wire.store.parquet import Decoder
from ...stream.wire.store.tables import Minutes, Processes, StoreTable
from .store import Store


def _bucket_of(path: str) -> str:
    return path.partition("/")[0]


class StoreInBuckets(Store):
    """With any local `folders` too. A failed request is an error, and no damaged file."""

    def __init__(
        self, places: Sequence[str], folders: Sequence[Path], warn: Callable[[str], None]
    ) -> None:
        super().__init__(folders, warn)
        self._buckets = {name: open_s3(name) for name in {_bucket_of(one) for one in places}}
        self._stores = [f"{one.removesuffix(f'/{STORE_FOLDER}')}/{STORE_FOLDER}" for one in places]
        self._objects: dict[StoreFile, fs.FileInfo] = {}
        for place, store in zip(places, self._stores, strict=True):
            if not any(self._list(store, table) for table in (Processes, Minutes)):
                raise KinestreamError(f"s3://{place} has no store; give what --upload was given")

    def _list(self, store: str, table: type[StoreTable]) -> list[tuple[StoreFile, fs.FileInfo]]:
        folder = f"{store}/{table.FOLDER}"
        try:
            selector = fs.FileSelector(folder, allow_not_found=True)
            listed = self._buckets[_bucket_of(store)].get_file_info(selector)
        except (OSError, ValueError) as error:
            raise KinestreamError(f"cannot list s3://{folder}: {s3_reason(error)}") from None
        named = ((file_named(one.base_name, Path("s3:", folder)), one) for one in listed)
        return [(file, one) for file, one in named if file and one.is_file]

    def _listed(self, table: type[StoreTable]) -> dict[str, StoreFile]:
        """A file that has grown may be there under two names. The later one has more."""
        found = [one for store in self._stores for one in self._list(store, table)]
        found.sort(key=lambda one: (not one[0].is_kept, one[1].mtime_ns, one[0]))
        self._objects |= dict(found)
        return {file.id: file for file, _ in found} | super()._listed(table)

    def _decoder(self, file: StoreFile, table: type[StoreTable]) -> Decoder:
        if file not in self._objects:
            return super()._decoder(file, table)
        path = self._objects[file].path
        try:
            source = self._buckets[_bucket_of(path)].open_input_file(path)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise KinestreamError(f"cannot read s3://{path}: {s3_reason(error)}") from None
        return Decoder(file, table, source)
