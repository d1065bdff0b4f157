"""Lets a site rebuild the global model from compressed steps, under `compression.down`.

A site is sent only the steps since the last model that it had, and the hash of the result. A site
that cannot reproduce the hash says so, and is sent the whole model.
"""

from contextlib import suppress
from dataclasses import replace

from flwr import common
from flwr.common import FitIns, Parameters, Scalar

from clients import Client, Instruction, Layout, StateStore, Tensors
from clients.transforms.codec import Codec
from clients.vector import changing
from flwr_baselines.storage.trees import weights_sha256
from strategies.transforms.downlink import follow

BEHIND, _RESULT = "it lacks the model before these steps", "model_sha256"


class Behind(Exception):
    pass


def short_message(shortcut: Instruction, whole: Tensors) -> tuple[Parameters, dict[str, Scalar]]:
    arrays, config = shortcut.to_flower()
    return common.ndarrays_to_parameters(arrays), config | {_RESULT: _sha256(changing(whole))}


def caught_up(client: Client, codec: Codec, ins: FitIns) -> FitIns:
    """Returns the message with the whole model rebuilt, and stores that model for next time.

    Raises `Behind` if the site lacks the model that the steps start from.
    """
    assert client.store is not None
    shelf, config = StateStore(client.store.folder / "received"), dict(ins.config)
    arrays, wanted = common.parameters_to_ndarrays(ins.parameters), config.pop(_RESULT, None)
    if wanted is None:
        tensors = changing(Instruction.from_flower(arrays, config, client.layout).tensors)
        shelf.save(client.client_id, 1, tensors)
        return ins
    with suppress(OSError):
        shortcut = Instruction.from_flower(arrays, config, Layout({}))
        whole = follow(codec, shelf.load(client.client_id, 1), shortcut)
        if _sha256(whole.tensors) == wanted:
            shelf.save(client.client_id, 1, whole.tensors)
            tensors = {n: whole.tensors[n] for n in client.layout.shared if n in whole.tensors}
            arrays, config = replace(whole, tensors=tensors).to_flower()
            return FitIns(common.ndarrays_to_parameters(arrays), config)
    raise Behind


def _sha256(tensors: Tensors) -> str:
    return weights_sha256(dict(sorted(tensors.items())))
