"""A site in this process, and what a server of any intent might send it."""

import json
from pathlib import Path

import made_up
import torch
from flwr.common import EvaluateIns, FitIns, GetPropertiesIns

from clients.protocol import Assignment, Instruction, to_messages
from flwr_baselines.assembly.experiment import OwnData, assemble
from flwr_baselines.deployment.handshake import HELLO, TERMS, Hello, Terms
from flwr_baselines.deployment.policy import Policy
from flwr_baselines.deployment.site import Site
from flwr_baselines.deployment.site_client import SiteClient

CPU = torch.device("cpu")
COLUMNS = ["age", "dose", "ward", "ill"]
DP_SGD = {"privacy": {"level": "example", "noise_multiplier": 1.5}}
ENCODING = """
numbers: {Age: {mean: 55, std: 20}, dose: {mean: 1500, std: 900}}
categories: {ward: [A, b, c]}
classes: ["no", "yes"]
"""


def client(config, rows=None, columns=COLUMNS, client_id=0, **policy):
    data = Path(made_up.write(f"site-{client_id}.csv", rows or made_up.patients(), columns))
    site = Site(config, CPU, data, Path("state"), Policy(**policy))
    site.require_ids([client_id])
    return SiteClient(site, client_id)


def hello_of(client):
    return Hello.model_validate_json(client.get_properties(GetPropertiesIns({})).properties[HELLO])


def sent(folder="state"):
    return [json.loads(line) for line in Path(folder, "sent.jsonl").read_text().splitlines()]


class Server:
    """It agrees on terms with one site, and then sends whatever it is told to."""

    def __init__(self, config, client, run="a" * 32):
        self.terms = Terms.agreed([hello_of(client).holding.own], None, run)
        own = OwnData(self.terms.apply(None), {})
        self.weights = assemble(config, CPU, own=own).strategy.weights

    def message(self, server_round, config, shift=0.0):
        weights = {name: w + shift for name, w in self.weights.items()}
        (message,) = to_messages([Assignment(0, Instruction(server_round, weights, config=config))])
        return message[0], message[1] | {TERMS: self.terms.model_dump_json()}

    def fit(self, client, server_round=1, shift=0.0, **config):
        return client.fit(FitIns(*self.message(server_round, config, shift)))

    def evaluate(self, client, server_round=1, **config):
        return client.evaluate(EvaluateIns(*self.message(server_round, config)))
