"""ONNX graphs on one of ONNX Runtime's providers."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vlachunk.errors import InputError, InstallError, require_choice
from vlachunk.remote.process import inference_threads

try:
    import onnxruntime
except ModuleNotFoundError as error:
    raise InstallError(
        "An exported policy needs onnxruntime, which is not installed. "
        "In a clone, run `pip install './light[onnx]'`, or `pip install '.[onnx]'` for the whole of vlachunk."
    ) from error

CPU = "cpu"
PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    CPU: "CPUExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",  # which is never the default, as it compiles for minutes
}
_PROVIDER_OPTIONS = {"cuda": {"use_tf32": "0"}, "coreml": {"ModelFormat": "MLProgram"}}
_ERRORS_ONLY = 3


def choose_provider(device: str | None) -> str:
    """Return a key of `PROVIDERS`: the one asked for, or the best that is installed."""
    installed = [
        name for name, provider in PROVIDERS.items() if provider in onnxruntime.get_available_providers()
    ]
    if device is None:
        return installed[0]
    name = "coreml" if device == "mps" else device
    require_choice("device for an exported policy:", name, PROVIDERS)
    if name not in installed:
        raise InputError(f"This build of ONNX Runtime has no {name}. It has {', '.join(installed)}.")
    return name


def runtime_version() -> str:
    return onnxruntime.__version__


class Graph:
    def __init__(self, path: Path, provider: str) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        threads = os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = (
            int(threads) if threads.isdecimal() else inference_threads(is_large=True)
        )
        # Idle threads would otherwise spin against the other graph's, and against the tick.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = [
            (PROVIDERS[name], _PROVIDER_OPTIONS.get(name, {})) for name in dict.fromkeys([provider, CPU])
        ]
        self._session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
        if PROVIDERS[provider] not in self._session.get_providers():
            raise RuntimeError("its libraries did not load")
        self._inputs = {value.name: value.shape for value in self._session.get_inputs()}
        self._outputs = [value.name for value in self._session.get_outputs()]

    def takes_batches(self, name: str) -> bool:
        """Return whether this input's first dimension may have any size."""
        return not isinstance(self._inputs[name][0], int)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the outputs by name. Inputs that the graph does not read are ignored."""
        outputs = self._session.run(None, {name: np.ascontiguousarray(inputs[name]) for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))
