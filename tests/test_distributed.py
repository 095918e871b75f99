import pytest

from kd_jax import distributed
from kd_jax.errors import UserError


@pytest.fixture
def initialize_calls(monkeypatch):
    """Replaces `jax.distributed.initialize`, and collects the keyword arguments of its calls."""
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **options: calls.append(options))
    return calls


@pytest.mark.parametrize(
    ("coordinator", "bind_address"),
    [("host0.example:1234", None), ("127.0.0.1:1234", "127.0.0.1:1234"), ("localhost:1234", "localhost:1234")],
)
def test_bind_address_is_jax_default_unless_coordinator_is_loopback(initialize_calls, coordinator, bind_address):
    distributed.initialize_processes(coordinator, 2, 0)
    assert [options.get("coordinator_bind_address") for options in initialize_calls] == [bind_address]


@pytest.mark.parametrize(
    ("environment", "call_count"),
    [({}, 0), ({"SLURM_NTASKS": "4"}, 0), ({"SLURM_STEP_NUM_TASKS": "4"}, 1), ({"TPU_WORKER_HOSTNAMES": "a,b"}, 1)],
)
def test_initialize_processes_connects_only_in_cluster_launch(initialize_calls, monkeypatch, environment, call_count):
    for variable_name, variable_value in environment.items():
        monkeypatch.setenv(variable_name, variable_value)
    distributed.initialize_processes()
    assert len(initialize_calls) == call_count


@pytest.mark.parametrize("arguments", [("localhost:1234", None, None), ("localhost:1234", 2, 2), ("localhost", 2, 0)])
def test_initialize_processes_rejects_incomplete_or_invalid_arguments(initialize_calls, arguments):
    with pytest.raises(UserError, match=r"HOST:PORT.*got.*localhost"):
        distributed.initialize_processes(*arguments)
