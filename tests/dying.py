"""tiny's network, whose import makes a site die in the phase of secure aggregation in $DIE_IN."""

import os
import signal

import tiny

from flwr_baselines.deployment.masking.site_side import Masker

if phase := os.environ.get("DIE_IN"):
    setattr(Masker, phase, lambda *arguments: os.kill(os.getpid(), signal.SIGKILL))


class Net(tiny.Net):
    pass
