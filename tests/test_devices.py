"""The weights do not depend on the device count, the process count, the steps per call, or interruptions."""

import http.server
import json
import random
import re
import shutil
import signal
import socket
import threading
import time

import numpy as np
import pytest
import safetensors.numpy

from kd_jax import recipes

SGD_OVERRIDES = {"train.optimizer": "sgd", "train.learning_rate": 0.002, "train.steps": 7}
# Programs are not optimized, and process 0 compiles each multi-process program for all processes.
FAST_COMPILE_ENVIRONMENT = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_SHARE_BINARY_BETWEEN_HOSTS": "1"}
RUN_RECIPES_SCRIPT = """
import contextlib, json, sys
from kd_jax import distributed, models, parallel, plugins, recipes
tiny_model_name, jobs, process_arguments, use_cpu_kernels = json.loads(sys.argv[1])
models.registry.ARCHITECTURES["tiny"] = plugins.load_object(tiny_model_name)  # A router requires registered names.
distributed.initialize_processes(*process_arguments)
with contextlib.nullcontext() if use_cpu_kernels else parallel.disable_cpu_kernels():
    for job in jobs:
        recipes.run(*job)
"""
# Reproduces what importing JAX does on a TPU VM. The test's loopback server emulates the VM's metadata service.
TPU_POD_SCRIPT = """
import os, jax
from jax._src.clusters import cloud_tpu_cluster
from kd_jax import distributed
cloud_tpu_cluster.running_in_cloud_tpu_vm = True
os.environ["TPU_ML_PLATFORM"] = "JAX"
os.environ.pop("TPU_SKIP_MDS_QUERY")
distributed.initialize_processes()
print("process", jax.process_index(), "of", jax.process_count())
"""


@pytest.fixture(scope="module")
def classifier_overrides(tiny_model_name, digits, tmp_path_factory):
    """The overrides of a classifier run. Its source is an .npz file, since "digits" imports scikit-learn."""
    source_path = tmp_path_factory.mktemp("source") / "digits.npz"
    np.savez(source_path, images=digits.train.images, labels=digits.train.labels)
    overrides = {"data.source": source_path, "model": tiny_model_name, "train.steps_per_call": 7, "report": False}
    return SGD_OVERRIDES | overrides


@pytest.fixture(scope="module")
def recipe_overrides(teacher_path):
    """Maps CONFIG or CONFIG:VARIANT to the overrides of a short run."""

    def create_sgd_overrides(config_group):
        return {f"{config_group}.{field_name}": field_value for field_name, field_value in SGD_OVERRIDES.items()}

    few_shot_overrides = {"data.source": "digits", "ways": 3, "episodes": 4}
    overrides_by_name = {
        # Stage 1 has one step, because rounding errors over several steps can change which negative is mined.
        "quickstart": {"teacher.source": str(teacher_path), "teacher.online": True, "guard": False, "baseline": False}
        | {"train.steps": 8, "student.model": "tiny"},
        "data_free": create_sgd_overrides("generator") | {"teachers": [str(teacher_path)], "student.model": "tiny"},
        "router": create_sgd_overrides("gate")
        | {
            "domains": ["a=digits#0:3", "b=digits#3:6"],
            "experts": "tiny",
            "gate.model": "tiny",
            "data.size": 8,
            "method": "gate",
        },
        "few_shot:one task": few_shot_overrides | {"model": "tiny"},
        "few_shot": few_shot_overrides | {"method": "fomaml", "train.batch_size": 8},
    }
    return {
        run_name: SGD_OVERRIDES | {"report": False} | overrides for run_name, overrides in overrides_by_name.items()
    }


def load_flat_weights(run_directory):
    files = sorted((run_directory / "model").rglob("*.safetensors"))
    return np.concatenate(
        [array.ravel() for file in files for _, array in sorted(safetensors.numpy.load_file(file).items())]
    )


def read_logged_steps(run_directory):
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [(record["stage"], record["step"]) for record in records]


@pytest.fixture(scope="module")
def single_device_runs(recipe_overrides, tiny_model_name, tmp_path_factory, run_python):
    """The directory of each recipe's run with one device and one step per call."""
    output_directory = tmp_path_factory.mktemp("single_device")
    jobs = [
        (run_name.partition(":")[0], str(output_directory / run_name), overrides)
        for run_name, overrides in recipe_overrides.items()
    ]
    run_python("-c", RUN_RECIPES_SCRIPT, json.dumps([tiny_model_name, jobs, [], True]), **FAST_COMPILE_ENVIRONMENT)
    return output_directory


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def get_latest_checkpoint_step(run_directory):
    checkpoint_names = [path.name for path in run_directory.glob("stages/*/checkpoints/*")]
    return max(map(int, filter(str.isdigit, checkpoint_names)), default=0)


def wait_for_checkpoint(process, run_directory, after_step=0):
    while get_latest_checkpoint_step(run_directory) <= after_step:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def wait_for_success(processes):
    outputs = [process.communicate(timeout=900)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs


def format_flags(overrides):
    return [f"--config.{field}={field_value}" for field, field_value in overrides.items()]


@pytest.mark.parametrize(("process_count", "device_count"), [(1, 4), (2, 1)])
def test_sharded_multi_step_run_matches_single_device_run(
    recipe_overrides, single_device_runs, tiny_model_name, tmp_path, start_python, process_count, device_count
):
    """The sharded runs have seven steps per call. With four devices, they also use the accelerator code path."""
    if process_count > 1:  # One few-shot config suffices, since sharding is equal across processes and devices.
        recipe_overrides = {
            run_name: overrides for run_name, overrides in recipe_overrides.items() if run_name != "few_shot"
        }
    jobs = []
    for run_name, overrides in recipe_overrides.items():
        multi_step_overrides = {
            field.replace("steps", "steps_per_call"): 7 for field in overrides if field.endswith("train.steps")
        }
        jobs.append((run_name.partition(":")[0], str(tmp_path / run_name), overrides | multi_step_overrides))
    address = f"127.0.0.1:{find_free_port()}"
    processes = []
    for process_index in range(process_count):
        process_arguments = [address, process_count, process_index] if process_count > 1 else []
        command = ["-c", RUN_RECIPES_SCRIPT, json.dumps([tiny_model_name, jobs, process_arguments, device_count == 1])]
        processes.append(start_python(*command, device_count=device_count, **FAST_COMPILE_ENVIRONMENT))
    wait_for_success(processes)
    for run_name in recipe_overrides:
        actual_directory, expected_directory = tmp_path / run_name, single_device_runs / run_name
        np.testing.assert_allclose(
            load_flat_weights(actual_directory), load_flat_weights(expected_directory), 1e-4, 1e-4, err_msg=run_name
        )
        assert read_logged_steps(actual_directory) == read_logged_steps(expected_directory)


def test_run_rejects_batch_size_not_divisible_by_device_count(monkeypatch, run_cli, tmp_path):
    monkeypatch.setattr("jax.device_count", lambda: 4)
    _, _, error_output = run_cli("run", "quickstart", "--config.train.batch_size=30", "--workdir", tmp_path)
    assert error_output.endswith("kd-jax: batch_size must be divisible by the device count, 4, got 30.\n")


def test_sigterm_or_sigkill_to_one_process_terminates_both(classifier_overrides, tmp_path, start_python):
    """The images are streamed, so each process reads its shard of every batch."""

    def start_processes():
        command = ["-m", "kd_jax", "run", "classifier", *format_flags(classifier_overrides | {"train.steps": 700_000})]
        command += ["--workdir", tmp_path, "--coordinator", f"127.0.0.1:{find_free_port()}", "--processes", 2]
        environment_overrides = {
            "KD_JAX_CHECKPOINT_SECONDS": "600",
            "KD_JAX_PROGRESS_SECONDS": "0",
            "KD_JAX_MEMORY_MB": "0",
        }
        environment_overrides |= FAST_COMPILE_ENVIRONMENT
        processes = [start_python(*command, "--process-id", index, **environment_overrides) for index in (0, 1)]
        progress_line = next(line for line in processes[0].stdout if "steps/s" in line)
        return processes, int(re.search(r"classifier: ([\d,]+) of", progress_line)[1].replace(",", ""))

    processes, _ = start_processes()
    processes[1].terminate()
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [130, 130], outputs
    checkpoint_step = get_latest_checkpoint_step(tmp_path)
    assert f"at step {checkpoint_step} of" in outputs[0]

    (surviving_process, killed_process), first_reported_step = start_processes()
    killed_process.kill()
    output = surviving_process.communicate(timeout=120)[0]
    assert first_reported_step == checkpoint_step + 14  # Progress is first logged after two calls.
    assert surviving_process.returncode != 0
    assert "Traceback" not in output, output
    assert re.search("Lost the connection|other task", output), output


def test_killed_run_resumes_on_same_or_other_device_count(classifier_overrides, tmp_path, start_python, run_python):
    overrides = classifier_overrides | {"train.steps": 140}
    recipes.run("classifier", tmp_path / "uninterrupted", overrides)
    command, rng = ["-m", "kd_jax", "run", "classifier", *format_flags(overrides), "--workdir"], random.Random(0)

    def interrupt_run(signal_number):
        previous_step = get_latest_checkpoint_step(tmp_path / "killed")
        # With a checkpoint after every call, the signal is likely to arrive during a write.
        process = start_python(*command, tmp_path / "killed", KD_JAX_CHECKPOINT_SECONDS="0")
        wait_for_checkpoint(process, tmp_path / "killed", previous_step)
        time.sleep(rng.uniform(0, 0.1))
        process.send_signal(signal_number)
        return process.communicate()[0]

    interrupt_run(signal.SIGKILL)
    assert "The same command resumes" in interrupt_run(signal.SIGTERM)
    shutil.copytree(tmp_path / "killed", tmp_path / "two_devices")
    recipes.run("classifier", tmp_path / "killed", overrides)
    expected = load_flat_weights(tmp_path / "uninterrupted")
    np.testing.assert_array_equal(load_flat_weights(tmp_path / "killed"), expected)
    run_python(*command, tmp_path / "two_devices", device_count=2, **FAST_COMPILE_ENVIRONMENT)
    np.testing.assert_allclose(load_flat_weights(tmp_path / "two_devices"), expected, atol=2e-2)


def create_metadata_server(worker_index):
    attributes = {"agent-worker-number": worker_index, "worker-network-endpoints": "127.0.0.1,127.0.0.1"}

    class MetadataHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(attributes.get(self.path.rpartition("/")[2], "")).encode())

    return http.server.HTTPServer(("127.0.0.1", 0), MetadataHandler)


def test_tpu_pod_workers_initialize_without_arguments(start_python, request):
    port, processes = find_free_port(), []
    for worker_index in (0, 1):
        server = create_metadata_server(worker_index)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        request.addfinalizer(server.shutdown)
        environment_overrides = {
            "GCE_METADATA_IP": f"127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "JAX_COORDINATOR_PORT": str(port),
            "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        }
        processes.append(start_python("-c", TPU_POD_SCRIPT, **environment_overrides))
    outputs = wait_for_success(processes)
    assert [re.search(r"process \d of \d", output)[0] for output in outputs] == ["process 0 of 2", "process 1 of 2"]
