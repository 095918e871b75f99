"""ONNX Runtime sessions, for ONNX teachers and for checking exports."""

import os
from pathlib import Path
from typing import Any

from kd_jax.errors import import_extra

_FATAL_SEVERITY = 4


def create_onnx_session(serialized_model: bytes, optimized_path: Path | None = None) -> Any:
    """Returns an `onnxruntime.InferenceSession` on the CPU cores that this process may use.

    Args:
        serialized_model: The ONNX model.
        optimized_path: If set, only the optimizations that keep the graph portable apply, and it is written there.
    """
    onnxruntime = import_extra("onnxruntime", "onnx")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_SEVERITY  # ONNX Runtime also raises its errors.
    options.intra_op_num_threads = os.process_cpu_count()
    # ONNX Runtime's spinning threads would compete with XLA's threads for cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if optimized_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(optimized_path)
    return onnxruntime.InferenceSession(serialized_model, options, providers=["CPUExecutionProvider"])
