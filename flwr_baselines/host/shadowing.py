"""A clear error for when a user's module has the name of one of our top-level packages."""

import importlib.util
from pathlib import Path

OWN_PACKAGES = {
    "clients": "protocol.py",
    "partitions": "label_skew.py",
    "strategies": "composed.py",
}


def require_own_packages() -> None:
    for package, landmark in OWN_PACKAGES.items():
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and not Path(spec.origin).with_name(landmark).exists():
            raise ImportError(
                f"your module {spec.origin} shadows the `{package}` package of flwr-baselines, "
                "because it comes first on Python's import path; rename it",
                name=package,
            )
