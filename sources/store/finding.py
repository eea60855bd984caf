"""Finds the stores among a command's paths. It does not import pyarrow."""

from collections.abc import Iterable
from pathlib import Path

from ...stream.wire.store.names import STORE_FOLDER, files_in
from ...stream.wire.store.tables import Minutes, Processes
from ...stream.wire.store.writers import writers_in

_PLACES = (STORE_FOLDER, f"*/{STORE_FOLDER}", f"*/*/{STORE_FOLDER}")


def find_stores(paths: Iterable[Path]) -> list[Path]:
    """A path can be a store, a trace folder, or a folder of trace folders."""
    found = {}
    for path in filter(Path.is_dir, paths):
        for folder in (path, *(one for place in _PLACES for one in sorted(path.glob(place)))):
            tables = (files_in(folder / table.FOLDER) for table in (Processes, Minutes))
            if any(tables) or writers_in(folder):
                found[folder.resolve()] = folder
    return list(found.values())
