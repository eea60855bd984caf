"""What a launcher's environment variables say about a process."""

from collections import defaultdict
from collections.abc import Mapping

from .settings import is_loopback

# torchrun's first: under srun, SLURM_PROCID numbers the launchers and not the ranks.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),  # Lightning's own launcher
)


def number_in(variables: Mapping[str, str], key: str) -> int | None:
    text = variables.get(key, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def rank_in(variables: Mapping[str, str]) -> tuple[str, int, int | None] | None:
    """The variable that gives it, the rank, and the number of ranks."""
    for name, size_name in _RANK_VARIABLES:
        if name == "LOCAL_RANK" and variables.get("NODE_RANK") != "0":
            break  # how many ranks the nodes before it have is not known
        if (rank := number_in(variables, name)) is not None and rank < 1 << 31:
            size = number_in(variables, size_name)
            return name, rank, size if size is None or size < 1 << 31 else None
    return None


def job_in(variables: Mapping[str, str], host: str) -> str:
    """A name that all ranks of one job come to, on every host. Empty if there is none."""
    value = defaultdict(str, variables)
    master, port, run_id = value["MASTER_ADDR"], value["MASTER_PORT"], value["TORCHELASTIC_RUN_ID"]
    names = (
        value["KINESTREAM_JOB"],
        value["SLURM_JOB_ID"] and f"slurm-{value['SLURM_JOB_ID']}" + (port and f"-{port}"),
        "" if run_id == "none" else run_id,
        # The one thing that ranks must agree on.
        master and port and f"{host if is_loopback(master) else master}-{port}",
        value["PMIX_NAMESPACE"],
        value["KINESTREAM_LAUNCH"],
    )
    return next(filter(None, names), "")[:256]
