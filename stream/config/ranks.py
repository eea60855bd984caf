"""What a launcher's environment variables say about a process."""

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
    given, run_id, master, port, slurm, mpi, launch = (
        variables.get(name, "")
        for name in (
            *("KINESTREAM_JOB", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
            *("SLURM_JOB_ID", "PMIX_NAMESPACE", "KINESTREAM_LAUNCH"),
        )
    )
    if master and port:  # the one thing that ranks must agree on
        master = f"{host if is_loopback(master) else master}-{port}"
    slurm = slurm and f"slurm-{slurm}{f'-{port}' * bool(port)}"
    run_id = "" if run_id == "none" else run_id
    return (given or slurm or run_id or (port and master) or mpi or launch)[:256]
