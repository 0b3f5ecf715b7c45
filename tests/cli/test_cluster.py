"""Which GPUs a process takes. JAX's own `initialize` runs, with stand-ins for its connections."""

import os
from unittest import mock

import jax
import pytest
from jax._src import clusters, distributed

from attention_jax._cli import cluster
from attention_jax.errors import InputError

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def slurm(tasks, hosts, local_id):
    counts = {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_NODES": hosts, "SLURM_LOCALID": local_id, "SLURM_PROCID": local_id}
    return {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost"} | {name: str(n) for name, n in counts.items()}


def open_mpi(on_host, rank):
    return {"OMPI_COMM_WORLD_LOCAL_SIZE": str(on_host), "OMPI_COMM_WORLD_LOCAL_RANK": str(rank)}


@pytest.fixture
def gpus_given(monkeypatch):
    """Joins in this environment, and returns the GPUs that JAX would then use."""
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    detection = mock.Mock(side_effect=AssertionError("the detection of clusters may ask a metadata server"))
    monkeypatch.setattr(clusters.ClusterEnv, "auto_detect_unset_distributed_params", detection)

    def join(environment):
        with mock.patch.dict(os.environ, environment, clear=True):
            cluster.join("127.0.0.1:1", 8, 1)
        assert jax.distributed.is_initialized()
        return settings["jax_cuda_visible_devices"]

    return join


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        pytest.param({}, "all", id="no launcher"),
        pytest.param(slurm(8, 8, 0) | FOUR_GPUS, "all", id="a process to a host"),
        pytest.param(slurm(8, 2, 3) | FOUR_GPUS, "3", id="a process to a GPU"),
        pytest.param(slurm(8, 2, 3), "3", id="GPUs that Slurm does not list"),
        pytest.param(slurm(8, 2, 3) | {"CUDA_VISIBLE_DEVICES": "3"}, "all", id="a GPU bound to each task"),
        pytest.param(slurm(8, 4, 1) | FOUR_GPUS, "2,3", id="two processes to a host"),
        pytest.param(slurm(8, 2, 3) | {"JAX_LOCAL_DEVICE_IDS": "0,2"}, "0,2", id="the user's choice"),
        pytest.param(open_mpi(1, 0), "all", id="Open MPI, a process to a host"),
        pytest.param(slurm(2, 2, 0) | open_mpi(4, 2), "2", id="Open MPI inside Slurm"),
    ],
)
def test_a_process_takes_its_share_of_the_hosts_gpus(gpus_given, environment, expected):
    assert gpus_given(environment) == expected


def test_a_malformed_variable_is_named(gpus_given):
    with pytest.raises(InputError, match="SLURM_LOCALID must be a whole number"):
        gpus_given(slurm(8, 2, "first"))
