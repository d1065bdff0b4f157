"""Libraries that only some runs need."""

import importlib
from typing import Any

from flwr_baselines.errors import KeyProblem

# The extras of pyproject.toml. A message names their libraries, because `pip install .[hf]` works
# only in a checkout, and `pip install flwr-baselines[hf]` only where this package is installed.
REQUIREMENTS = {
    "datasets": ("datasets>=4,<5", "flwr-datasets>=0.6"),
    "hf": ("peft>=0.17", "transformers>=4.56"),
    "onnx": ("onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.3"),
    "tables": ("pyarrow>=21", "python-calamine>=0.4"),
    "tensorboard": ("tensorboard>=2.16",),
    "timm": ("timm>=1.0",),
    "wandb": ("wandb>=0.32",),
}
# The extra that brings each module.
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


def install_command(extra: str) -> str:
    return "pip install " + " ".join(f'"{requirement}"' for requirement in REQUIREMENTS[extra])


def how_to_install(module: str) -> str:
    return f"needs {module}: {install_command(EXTRAS[module])}"


def require(module: str, key: str) -> Any:
    """The module, for the config key that asks for it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise KeyProblem(key, how_to_install(module)) from None
