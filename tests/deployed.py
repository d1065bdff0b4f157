"""Servers and clients as real processes on loopback."""

from contextlib import ExitStack

import pytest
import tiny
from processes import forked, free_port


class Deployment:
    def __init__(self, stack, overrides):
        self._stack = stack
        self.config = tiny.write_config("c.yaml", overrides)
        self.address = f"127.0.0.1:{free_port()}"

    def server(self, *options):
        return self._start("server", "--out", "out", *options)

    def client(self, ids, *options):
        return self._start("client", "--id", ids, *options)

    def _start(self, role, *options):
        process = forked(role, self.config, "--address", self.address, *options)
        return self._stack.enter_context(process)


@pytest.fixture
def deploy():
    with ExitStack() as stack:
        yield lambda overrides=None: Deployment(stack, overrides)
