"""One real Ray, whose workers serve run after run as they do in a sweep."""

import pytest

from flwr_baselines.runtimes.ray_teams import keeping_workers


@pytest.fixture(scope="module")
def warm_ray():
    with keeping_workers():
        yield
