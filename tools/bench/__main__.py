"""Usage: python -m kinestream.tools.bench STAND_IN_LIBCUPTI [GROUP...]"""

import os
import sys

from .agent_cost import agent_cost, graph_cost, kill_loss
from .alarm_rates import alarm_rates
from .big_trace import replay_cost
from .budget_cost import budget_cost
from .hub_cost import hub_cost, large_hub_cost
from .job_cost import job_cost
from .name_cost import name_cost
from .node_cost import graphs_cost, rank_cost, scaling, training_cost
from .stack_cost import stack_cost
from .stage_cost import stage_cost
from .viewer_cost import viewer_cost
from .week import week_cost

USUAL = {
    "job": job_cost,
    "budget": budget_cost,
    "stacks": stack_cost,
    "graphs": graph_cost,
    "stages": stage_cost,
    "agent": agent_cost,
    "names": name_cost,
    "rank": rank_cost,
    "node": training_cost,
    "node-graphs": graphs_cost,
    "cores": scaling,
    "viewers": viewer_cost,
    "hub": hub_cost,
    "store": kill_loss,
}
GROUPS = USUAL | {
    "replay": replay_cost,
    "week": week_cost,
    "alarms": alarm_rates,
    "large-hub": large_hub_cost,
}

os.environ["BENCH_LIBCUPTI"], *names = sys.argv[1:]
if unknown := set(names) - GROUPS.keys():
    sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(GROUPS)}")
print("GPU activity is simulated. Ratios are ours over the peer's, measured in this run.")
for name in names or USUAL:
    GROUPS[name]()
