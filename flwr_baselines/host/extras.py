"""Libraries that only some runs need."""

import importlib
from typing import Any

from flwr_baselines.errors import KeyProblem

EXTRAS = {
    "datasets": "datasets",
    "flwr_datasets": "datasets",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "peft": "hf",
    "pyarrow": "tables",
    "python_calamine": "tables",
    "timm": "timm",
    "transformers": "hf",
}


def how_to_install(module: str) -> str:
    return f'needs {module}: pip install "flwr-baselines[{EXTRAS[module]}]"'


def require(module: str, key: str) -> Any:
    """The module, for the config key that asks for it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise KeyProblem(key, how_to_install(module)) from None
