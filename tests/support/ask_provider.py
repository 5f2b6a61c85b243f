"""`ask_provider.py qnn|webgpu|openvino MODEL...` writes MODEL.taken for each model that the provider takes whole."""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime


def options_without_fallback():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def compile_for_htp(path):
    """On x86-64 the graph is compiled for the device, and cannot be run."""
    import onnxruntime_qnn as qnn

    def devices():
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.get_ep_name()]

    if not devices():
        onnxruntime.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    options = options_without_fallback()
    backend = {"backend_path": qnn.get_qnn_htp_path(), "htp_arch": "73", "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices(), backend)
    try:
        onnxruntime.InferenceSession(path, options, enable_fallback=0)
    except Exception as error:
        # Without a device, some graphs whose nodes were all taken fail later, when memory is allocated for them.
        if "QNN_COMMON_ERROR_MEM_ALLOC" not in str(error):
            raise


def run_on_webgpu(path):
    providers = ["WebGpuExecutionProvider"]
    session = onnxruntime.InferenceSession(path, options_without_fallback(), providers, enable_fallback=0)
    types = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(int64)": np.int64}
    session.run(None, {info.name: np.zeros(info.shape, types[info.type]) for info in session.get_inputs()})


def run_on_openvino(path):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU")
    shapes = [[max(1, dim.min_length) for dim in port.partial_shape] for port in compiled.inputs]
    types = [port.element_type.to_dtype() for port in compiled.inputs]
    compiled(list(map(np.zeros, shapes, types)))


if __name__ == "__main__":
    target, *paths = sys.argv[1:]
    for path in map(Path, paths):
        with suppress(Exception):
            {"qnn": compile_for_htp, "webgpu": run_on_webgpu, "openvino": run_on_openvino}[target](path)
            path.with_suffix(".taken").touch()
