"""Makes up the interruptions that an earlier release did not record, from what it did."""

from ..analysis.time.purposes import TRAINING, purpose_of_frame, purpose_of_name
from ..model.digest import Tables
from ..model.extent import CPU
from ..model.frames import Frame
from ..model.incident import Incident
from ..model.interruption import STALLS, Interruption
from .restarts import Attempt


def guess_interruptions(attempt: Attempt, tables: Tables) -> list[Interruption]:
    """From its slow steps, and from the `tables` of its first rank."""
    told = (own for _, own in attempt.incidents if own.type == "slow_step")
    found = sorted(filter(None, map(_of_slow_step, told)))
    phases, stepping = tables.get(("regular_phases", CPU)), attempt.minutes["steps"] > 0
    if not phases or not stepping.any():
        return [own for own in found if own.cause != TRAINING]
    start_ns = attempt.clock.extent.startup_ns or int(attempt.minutes["start_ns"][stepping][0])
    end_ns = start_ns + int(attempt.minutes["step_total_ns"].sum())
    for name, (visits, time_ns) in zip(phases.names, phases.values.tolist(), strict=True):
        cause = purpose_of_name[name.partition(" (")[0]] or STALLS
        # Its first visit was told, and is counted here too. The others are taken to keep its beat.
        first = next((own for own in found if own.cause == cause and own.visits == 1), None)
        last_ns = min(start_ns + visits * (first.end_ns - start_ns), end_ns) if first else end_ns
        since_ns = first.start_ns if first else start_ns
        found = [own for own in found if own is not first]
        found.append(
            Interruption(cause, since_ns, max(last_ns, since_ns + time_ns), time_ns, visits)
        )
    return [own for own in found if own.cause != TRAINING]


def _of_slow_step(incident: Incident) -> Interruption | None:
    details, start_ns = incident.details, incident.start_ns
    usual_ns, line = details.get("usual_ns"), details.get("line")
    if type(usual_ns) is not int or (excess_ns := incident.end_ns - start_ns - usual_ns) <= 0:
        return None
    cause = "compilation" if details.get("cause") == "compilation" else ""
    cause = cause or purpose_of_name[str(details.get("name", ""))]
    if isinstance(line, dict) and not cause:
        cause = purpose_of_frame(Frame(str(line.get("function")), str(line.get("file"))))
    return Interruption(cause or STALLS, start_ns, start_ns + excess_ns, excess_ns)
