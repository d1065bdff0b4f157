import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import stand_in_gpu
import torch
from chats import language_models  # noqa: F401
from deployed import deploy  # noqa: F401
from hypothesis import settings
from warm_ray import warm_ray  # noqa: F401

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
# Several workers share the cores, and idle threads spin. Child processes keep the default.
torch.set_num_threads(1)
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """The user's cache stays untouched, and child processes find the modules beside the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLWR_BASELINES_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("FLWR_BASELINES_TOKEN", raising=False)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def scratch_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def figures_only_where_asked_for(request, monkeypatch):
    """Drawing them takes longer than a tiny run. Other processes draw them all the same."""
    if not request.node.get_closest_marker("figures"):
        for name in ("draw_curves", "draw_partition"):
            monkeypatch.setattr(f"flwr_baselines.training.run.{name}", lambda *a, **k: None)


@pytest.fixture
def gpu():
    """The name of the GPU: a real one if there is one, and else the stand-in."""
    with nullcontext() if HAS_GPU else stand_in_gpu.installed():
        yield "cuda:0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames or item.get_closest_marker("real_gpu"):
            item.add_marker(pytest.mark.cuda)


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not HAS_GPU:
        pytest.skip("needs a real GPU")
