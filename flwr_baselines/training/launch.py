"""Starting a simulated run. Its last checks come before torch is imported, which takes seconds."""

from typing import Any

from flwr_baselines.config import objects
from flwr_baselines.config.loader import flatten
from flwr_baselines.errors import InputError
from flwr_baselines.host.shadowing import require_own_packages
from flwr_baselines.training.request import Request


def simulate(request: Request) -> dict[str, Any]:
    """Returns the run's summary."""
    if (folder := request.folder) and folder.sites_file.exists():
        raise InputError(
            f"{folder.path} was run by a server; continue it with "
            f"`server {folder.config_file} --out {folder.path} --resume`"
        )
    objects.require_at_hand(flatten(request.config))
    require_own_packages()
    from flwr_baselines.training.run import train_run

    return train_run(request)
