"""Usage: python -m kinestream.tools.bench STAND_IN_LIBCUPTI [GROUP...]"""

import sys

from .agent_cost import agent_cost, flatness, node_cost
from .big_trace import replay_cost
from .budget_cost import budget_cost
from .graph_cost import graph_cost
from .harness import Bench
from .hub_cost import hub_cost
from .job_cost import job_cost
from .stack_cost import stack_cost
from .stage_cost import stage_cost
from .store_cost import store_cost
from .viewer_cost import viewer_cost
from .week import week_cost

GROUPS = {
    "job": job_cost,
    "budget": budget_cost,
    "stacks": stack_cost,
    "graphs": graph_cost,
    "stages": stage_cost,
    "agent": agent_cost,
    "node": node_cost,
    "flat": flatness,
    "viewers": viewer_cost,
    "hub": hub_cost,
    "store": store_cost,
    # Only when they are named:
    "replay": replay_cost,
    "week": week_cost,
}

names = sys.argv[2:] or list(GROUPS)[:-2]
if unknown := set(names) - GROUPS.keys():
    sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(GROUPS)}")
print("GPU activity is simulated. Ratios are ours over the peer's, measured in this run.")
bench = Bench(sys.argv[1])
for name in names:
    for result in GROUPS[name](bench):
        print(result, flush=True)
