"""Builds the topology that a config names: a tree, or a graph of links between clients."""

import logging
from pathlib import Path

from clients.protocol import draw_seed, generator
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.topology import NAMES
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host import extras
from strategies import Graph, Topology, Tree

_log = logging.getLogger(__name__)

_DEGREE, _GROUPS = 4, 5
_MOST_LINKS = 5 * 10**6


def build_topology(config: Named | None, clients: int, seed: int) -> Topology | None:
    if config is None:
        return None
    name, keys = name_and_keys(config)
    if name == "tree":
        if (groups := keys.get("groups", min(_GROUPS, clients))) > clients:
            raise KeyProblem("topology.groups", f"{groups} is more than the {clients} clients")
        return Tree(groups)
    graph = _graph(name, keys.get("degree", _DEGREE), clients, seed)
    if (parts := graph.parts()) > 1:
        _log.warning(
            "The topology is disconnected: its %d parts have no path between them, so their models "
            "will never agree.",
            parts,
        )
    return graph


def names_a_file(config: Named | None) -> bool:
    return isinstance(config, str) and config not in NAMES


def _graph(name: str, degree: int, clients: int, seed: int) -> Graph:
    links = clients * {"complete": clients - 1, "random": min(degree, clients)}.get(name, 0) // 2
    if links > _MOST_LINKS:
        raise KeyProblem("topology", f"has {links:,} links, and the limit is {_MOST_LINKS:,}")
    if name in ("ring", "complete"):
        return Graph.ring(clients) if name == "ring" else Graph.complete(clients)
    if name == "random":
        with plugins.blamed_on("topology"):
            return Graph.random(clients, degree, draw_seed(generator(seed, "topology")))
    if not (path := Path(name)).is_file():
        raise KeyProblem(
            "topology", f"expected {', '.join(NAMES)} or a file, but there is no {path}"
        )
    extras.require("pyarrow", "topology")
    from flwr_baselines.datasets.tables.edges import read_edges

    return Graph.of_edges(clients, read_edges(path, clients))
