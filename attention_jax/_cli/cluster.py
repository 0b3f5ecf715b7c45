"""Connecting the processes of a run, and sharing a host's GPUs among those that a launcher put on it."""

import math
import os

import jax

from attention_jax.errors import InputError

_SLURM_HOST_COUNTS = ("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES")


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connects to the other processes, if the flags ask for several. Call it before JAX computes anything."""
    if coordinator is None and processes is None and process_id is None:
        return
    if (
        coordinator is None
        or processes is None
        or process_id is None
        or not 0 <= process_id < processes
        or not coordinator.rpartition(":")[2].isdecimal()
    ):
        raise InputError("several processes need --coordinator=HOST:PORT, --processes=N and --process_id from 0 to N-1")
    # In JAX 0.12, a CPU collective hangs unless every process's program has the same source locations. By default the
    # cache ignores them, so one process could load a program that was traced elsewhere while another compiles its own.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_device_ids=_own_gpus(processes),
        # JAX's detection gives each process of Slurm or Open MPI one GPU, even if it has the host to itself.
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def _own_gpus(processes: int) -> list[int] | None:
    """Returns this process's share of the GPUs that it sees, or None to leave them all to it."""
    # JAX reads this variable itself.
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    rank, neighbors = _place_on_host(processes)
    if neighbors == 1:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible:
        return [rank]
    share = len(visible.split(",")) // neighbors
    # With fewer GPUs in sight than processes, the launcher has already given each process its own.
    return list(range(rank * share, (rank + 1) * share)) or None


def _place_on_host(processes: int) -> tuple[int, int]:
    """Returns this process's rank on its host, and how many processes the host has."""
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        return _number("OMPI_COMM_WORLD_LOCAL_RANK", 0), _number("OMPI_COMM_WORLD_LOCAL_SIZE", processes)
    # A batch script has a local id too, but only the tasks of `srun` have a step.
    if "SLURM_LOCALID" in os.environ and "SLURM_STEP_NODELIST" in os.environ:
        hosts = next((_number(name, 1) for name in _SLURM_HOST_COUNTS if name in os.environ), 1)
        return _number("SLURM_LOCALID", 0), math.ceil(_number("SLURM_NTASKS", processes) / max(hosts, 1))
    return 0, 1


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise InputError(f"the environment variable {variable} must be a whole number, got {text!r}")
    return int(text)
