"""The sink that writes rolling Chrome traces."""

from functools import partial
from pathlib import Path

import trio

from ...stream.runtime.fanout import Outlet
from ...stream.runtime.observers import Observers
from ..files.rolling import RollingFiles
from .repair import repair_folder


async def write_traces(
    files: RollingFiles, folder: Path, observers: Observers, batches: Outlet
) -> None:
    """Meanwhile it finishes the files that a killed agent left in the folder."""

    def on_repaired(path: Path) -> None:
        observers.log(f"repaired {path}, which an agent left unfinished")

    observers.tell("destination", kind="trace_dir", target=str(folder))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(files.sink, batches)
        repair = partial(repair_folder, folder, on_repaired, observers.warn_once)
        await trio.to_thread.run_sync(repair, abandon_on_cancel=True)
