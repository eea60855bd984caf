"""What only a process's whole stream shows, and the accounting of a part of it needs."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from .rows import LATEST_NS, Period

CPU = -1  # in place of a device
_MOST_PERIODS = 256
_Time = Annotated[int, Meta(ge=-LATEST_NS, le=LATEST_NS)]


class DevicePeriod(NamedTuple):
    device: Annotated[int, Meta(ge=CPU, lt=1 << 15)]
    start_ns: _Time
    end_ns: _Time


class Neighbour(NamedTuple):
    """GPU work just outside a period, which explains the gap at that end."""

    device: Annotated[int, Meta(ge=0, lt=1 << 15)]
    start_ns: _Time
    end_ns: _Time
    launch_ns: _Time
    launch_tid: _Time


class EarlierWork(NamedTuple):
    """What was launched before a trace began, and so belongs to none of its steps."""

    correlation: _Time  # of the trace's first call, which is higher than that of any such work
    until_ns: _Time  # when the GPU turned to the trace's own


class Extent(Struct, frozen=True):
    """When each device's time counts as busy or idle. The host's counts where no GPU's does."""

    periods: tuple[DevicePeriod, ...] = ()
    main_tid: _Time | None = None  # None if that was not recorded, as is the next
    startup_ns: _Time | None = None  # when start-up ended
    earlier_work: EarlierWork | None = None

    @property
    def gpus(self) -> list[int]:
        return sorted({period.device for period in self.periods} - {CPU})

    @property
    def gpu_period(self) -> Period | None:
        if not (own := [period for period in self.periods if period.device != CPU]):
            return None
        return min(period.start_ns for period in own), max(period.end_ns for period in own)

    def after(self, earlier: "Extent") -> "Extent":
        """With the periods of an earlier digest, or of an earlier agent."""
        joined: list[DevicePeriod] = []
        for period in sorted((*earlier.periods, *self.periods)):
            last = joined[-1] if joined else None
            if last and last.device == period.device and period.start_ns <= last.end_ns:
                joined[-1] = last._replace(end_ns=max(last.end_ns, period.end_ns))
            else:
                joined.append(period)
        latest = sorted(joined, key=lambda period: period.end_ns)[-_MOST_PERIODS:]
        return Extent(
            tuple(latest),
            self.main_tid or earlier.main_tid,
            self.startup_ns or earlier.startup_ns,
            self.earlier_work or earlier.earlier_work,
        )
