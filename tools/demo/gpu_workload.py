"""A small real GPU job, through cuda-python alone: for `demo` and `doctor`. Usage: SECONDS"""

import contextlib
import ctypes
import sys
import time
from collections.abc import Iterator

from ...sources.collector.job import collector
from ...sources.collector.job.library import Span
from ...sources.gpu.cuda_probe import checked
from ...stream.model.errors import describe
from ...stream.model.kinds import Kind

# Each spins for as many nanoseconds as it is told. PTX, so that it needs no compiler.
_KERNEL = """
.visible .entry %s(.param .u64 duration) {
    .reg .pred %%more;
    .reg .u64 %%now, %%until;
    ld.param.u64 %%until, [duration];
    mov.u64 %%now, %%globaltimer;
    add.u64 %%until, %%until, %%now;
spin:
    mov.u64 %%now, %%globaltimer;
    setp.lt.u64 %%more, %%now, %%until;
    @%%more bra spin;
    ret;
}
"""
_ONE_WARP = 1, 1, 1, 32, 1, 1  # the grid, and the block
# Op, kernel, nanoseconds
STEP = (("demo::short", "spin_short", 200_000), ("demo::long", "spin_long", 3_000_000))
PTX = ".version 6.3\n.target sm_50\n.address_size 64\n" + "".join(
    _KERNEL % kernel for _, kernel, _ in STEP
)


@contextlib.contextmanager
def _span(name: str, kind: Kind) -> Iterator[None]:
    library, span = collector(), Span(name=name.encode(), sequence=-1, kind=kind)
    span.key = ctypes.addressof(span)
    begun = library is not None and library.ks_begin(ctypes.byref(span))
    yield
    if library is not None and begun:
        library.ks_end(ctypes.c_void_p(span.key))


def main(seconds: float) -> None:
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))
    checked(driver.cuCtxSetCurrent(context))
    image = ctypes.create_string_buffer(PTX.encode())
    module = checked(driver.cuModuleLoadData(ctypes.addressof(image)))
    functions = {
        name: checked(driver.cuModuleGetFunction(module, name.encode())) for _, name, _ in STEP
    }
    until = time.monotonic() + seconds
    while True:
        with _span("step", Kind.USER_ANNOTATION):
            with _span("load_batch", Kind.USER_ANNOTATION):
                time.sleep(0.01)
            for op, name, duration_ns in STEP * 8:
                with _span(op, Kind.CPU_OP):
                    arguments = (duration_ns,), (ctypes.c_uint64,)
                    checked(driver.cuLaunchKernel(functions[name], *_ONE_WARP, 0, 0, arguments, 0))
            checked(driver.cuStreamSynchronize(0))
        if time.monotonic() > until:
            return


if __name__ == "__main__":
    try:
        with contextlib.suppress(KeyboardInterrupt):
            main(float(sys.argv[1]))
    except Exception as error:
        sys.exit(f"kinestream: error: the GPU workload failed: {describe(error)}")
