"""The pairs of traits that conflict, each with its reason.

The refusals, the warnings of speed options that stay off, the docs' compatibility page and the
test of every pair all come from here. In a reason, {a} and {b} stand for whatever has the first
and the second trait. The first row that applies is the one that the user is told.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from clients.compatibility.traits import Declaration
from clients.compatibility.traits import Trait as T


@dataclass(frozen=True)
class Conflict:
    first: T
    """The trait whose config key the error message names."""
    second: T
    reason: str

    def explain(self, first_name: str, second_name: str) -> str:
        return self.reason.format(a=first_name, b=second_name)


@dataclass(frozen=True)
class Clash:
    """A conflict that occurs in a run, with the config key to blame and the message."""

    key: str
    reason: str


def _uncovered(first: T, privacy: T, problem: str) -> Conflict:
    return Conflict(first, privacy, problem + ", which the ε of {b} would not cover")


_POOLED = "{b} has one client only, which holds everyone's data"
_NO_COIN = (
    "{a} takes the first updates to arrive, but the privacy accountant assumes that each client "
    "joins a round independently, with a fixed probability. Use privacy.level example, which does "
    "not assume that"
)

_TASKS = [
    Conflict(T.NEEDS_CLASSES, T.NO_CLASSES, "{a} works class by class, and {b} has no classes"),
    Conflict(
        T.NEEDS_GENERATED_TEXT,
        T.NO_GENERATION,
        "{a} scores generated answers, and {b} generates none; it is for the task instruction",
    ),
    Conflict(
        T.NEEDS_FEATURES,
        T.MANY_OUTPUTS,
        "{a} needs one feature vector for each example, and {b} has one for each token or pixel",
    ),
    Conflict(
        T.NEEDS_OUTPUTS,
        T.CONDENSED_OUTPUTS,
        "{a} needs each example's outputs, and {b} keeps only what its own scores need",
    ),
    Conflict(
        T.NEEDS_OUTPUT_ROWS,
        T.ARRAY_TARGETS,
        "{a} compares one row of outputs for each example, and {b} has a whole array",
    ),
    Conflict(
        T.SKEWS_BY_GROUP,
        T.NO_GROUPS,
        "{a} skews by class, and {b} has nothing to skew by; choose iid, or set data.owner "
        "or data.skew_by",
    ),
    Conflict(
        T.MOVES_IMAGES_ONLY,
        T.TARGET_MAPS,
        "{a} would move the images but not their masks; give it a method "
        "with_masks(images, masks, rng)",
    ),
]

_METHODS = [
    Conflict(
        T.NO_PLAIN_MEAN,
        T.OWN_MEAN,
        "{b} takes means over parts of the cohort; take the weighting equal or samples",
    ),
    Conflict(
        T.UNSEEN_CLIENTS,
        T.LOCAL_TENSORS,
        "unseen clients are scored with the global model, and under {b} a part of it is local",
    ),
    Conflict(
        T.NEEDS_SGD,
        T.ADAPTIVE_STEPS,
        "{a} takes a step to be the learning rate times the gradient, which is not so under {b}; "
        "use the optimizer sgd",
    ),
    Conflict(
        T.NEEDS_REWARDS,
        T.NO_FILTER,
        "{a} learns from which clients the filter keeps, so without a filter it has no reward; "
        "add the filter loss or accuracy",
    ),
    Conflict(
        T.DRAWS_BY_SIZE,
        T.WEIGHS_BY_SIZE,
        "{a} draws clients by their size and {b} weighs them by it, so size would count twice; "
        "use the weighting equal or the sampler uniform",
    ),
    Conflict(
        T.RUNS_MODELS_ON_SERVER,
        T.LOCAL_TENSORS,
        "{a} runs whole models on the server, but model.local keeps a part away",
    ),
    Conflict(
        T.FLOWER_CLIENT,
        T.CHANGES_STEPS,
        "a client of Flower's takes its own steps, but {b} changes the local steps; move its "
        "`fit` into the hooks of a clients.Client",
    ),
    Conflict(T.NEEDS_LOSSES, T.FLOWER_CLIENT, "{a} needs losses that a client of Flower's lacks"),
    Conflict(
        T.LOSES_TERMS,
        T.HAS_TERMS,
        "{a} does not declare takes_terms, so the strategy's terms would be lost",
    ),
]

_UPDATES = [
    Conflict(
        T.ACTS_ON_WEIGHTS,
        T.SENDS_NO_WEIGHTS,
        "{a} acts on the weights that clients send, and {b} sends none",
    ),
    Conflict(T.ATTACK, T.POOLS_DATA, _POOLED),
    Conflict(
        T.TRIGGER,
        T.LOCAL_TENSORS,
        "the success of {a} is scored on a global model, but model.local keeps a part away",
    ),
    Conflict(
        T.COMPRESSES_DOWN, T.CHOOSES_MODELS, "{b} decides for itself which model a client gets"
    ),
    Conflict(
        T.COMPRESSES_DOWN,
        T.ASYNCHRONOUS,
        "it sends the changes that lead to the newest model, but the clients of {b} get older ones",
    ),
]

_NETWORKS = [
    Conflict(
        T.SENDS_UNLIKE_WEIGHTS,
        T.ONE_NETWORK,
        "{b} averages one network, and cannot take {a}; ranks are for flora and flexlora, widths "
        "for heterofl and fedrolex, and per_client for feddf, fedmd, fedproto, fedgh, fedtgp and "
        "local_only",
    ),
    Conflict(
        T.ACTS_ON_WEIGHTS,
        T.UNLIKE_NETWORKS,
        "{a} acts on updates of one shape, and the clients have {b}",
    ),
    Conflict(T.FLOWER_CLIENT, T.UNLIKE_NETWORKS, "a client of Flower's has one network, not {b}"),
    Conflict(T.POOLS_DATA, T.UNLIKE_NETWORKS, "{a} has one client only, and so cannot take {b}"),
    Conflict(
        T.FROZEN_TENSORS,
        T.UNLIKE_SHAPES,
        "frozen tensors are the same at every client, which they cannot be with {b}",
    ),
    Conflict(
        T.MAPS_VIEWS,
        T.LOCAL_TENSORS,
        "{a} makes each client's model from the server's, but model.local keeps a part away",
    ),
    Conflict(
        T.HAS_VIEWS, T.ASYNCHRONOUS, "{b} sends the newest model, and would skip `client_view`"
    ),
    Conflict(
        T.TOPOLOGY, T.STAR, "{b} has one server; a graph is for dfedavg, and a tree for hierfavg"
    ),
    Conflict(
        T.COMPRESSES_UP,
        T.NO_SERVER,
        "{a} encodes a change of a client's model, and under {b} no neighbour has that model",
    ),
]

_TIME = [
    Conflict(T.CLOCK, T.POOLS_DATA, _POOLED),
    Conflict(
        T.OVER_SELECTS, T.ASYNCHRONOUS, "{b} takes the first to arrive anyway; remove this key"
    ),
    Conflict(T.OVER_SELECTS, T.OWN_COHORT, "{b} draws its own cohort; remove this key"),
    Conflict(T.REAL_ARRIVALS, T.SYNCHRONOUS, "real is for fedbuff or fedasync, not for {b}"),
    Conflict(T.REAL_ARRIVALS, T.CLOCK, "real has real times, so no system section"),
]

_PRIVACY = [
    Conflict(T.ASYNCHRONOUS, T.CLIENT_PRIVACY, _NO_COIN),
    Conflict(T.OVER_SELECTS, T.CLIENT_PRIVACY, _NO_COIN),
    _uncovered(T.NEEDS_LOSSES, T.PRIVACY, "{a} draws by the clients' losses"),
    _uncovered(T.POLLS, T.PRIVACY, "{a} asks the clients about their data"),
    _uncovered(T.OWN_COHORT, T.CLIENT_PRIVACY, "{a} draws and averages in its own way"),
    _uncovered(T.FILTERS, T.CLIENT_PRIVACY, "{a} lets one client's update decide on another's"),
    _uncovered(
        T.EXTRAS_UP, T.CLIENT_PRIVACY, "the clients of {a} send extras beside the clipped update"
    ),
    _uncovered(
        T.UNEQUAL_CHANCES, T.CLIENT_PRIVACY, "{a} gives some clients a higher chance than others"
    ),
    _uncovered(
        T.NO_PLAIN_SUM,
        T.CLIENT_PRIVACY,
        "{a} is no sum of clipped updates, and may let one client count for more",
    ),
    _uncovered(T.SEES_UPDATES, T.CLIENT_PRIVACY, "{a} sees the cohort without noise"),
    _uncovered(T.COLLUDES, T.CLIENT_PRIVACY, "{a} passes on what other clients have sent"),
    Conflict(
        T.DATA_IN_BUFFERS,
        T.CLIENT_PRIVACY,
        "{a} is a statistic of a client's data, and would have no noise; take model.norm group, "
        "or keep it out by model.local or model.freeze",
    ),
    _uncovered(T.POOLS_DATA, T.EXAMPLE_PRIVACY, "{a} cuts its rounds from everyone's examples"),
    _uncovered(T.READS_EXAMPLES, T.EXAMPLE_PRIVACY, "{a} may read its examples outside the loss"),
    _uncovered(
        T.MIXES_EXAMPLES, T.EXAMPLE_PRIVACY, "{a} lets one example affect the gradient of another"
    ),
    _uncovered(T.DATA_IN_TENSORS, T.EXAMPLE_PRIVACY, "a forward pass changes {a} without noise"),
]


def _unsummed(first: T, problem: str) -> Conflict:
    return Conflict(first, T.SECURE_AGGREGATION, problem + ", and {b} gives the server only a sum")


_SECURE_AGGREGATION = [
    Conflict(T.SECURE_AGGREGATION, T.POOLS_DATA, _POOLED),
    _unsummed(T.ASYNCHRONOUS, "{a} takes updates as they arrive"),
    _unsummed(T.OWN_COHORT, "{a} averages in its own way"),
    _unsummed(T.FILTERS, "{a} looks at single updates"),
    _unsummed(T.NEEDS_LOSSES, "{a} looks at single updates"),
    _unsummed(T.POLLS, "{a} asks single clients about their data"),
    _unsummed(T.EXTRAS_UP, "the clients of {a} send extras that could give their updates away"),
    _unsummed(T.NEEDS_SINGLE_UPDATES, "{a} looks at single updates"),
    _unsummed(T.NO_PLAIN_MEAN, "{a} is no plain weighted mean"),
    _unsummed(T.COMPRESSES_UP, "{a} has to be decoded client by client"),
    _unsummed(T.SCORES_AFTER_TRAINING, "{a} describes a single client's model"),
]

_DEPLOYMENT = [
    Conflict(
        T.UNSEEN_CLIENTS,
        T.DEPLOYMENT,
        "unseen clients are for simulation; leave a real site out of the run, and score the "
        "model there with `evaluate --data`",
    ),
    Conflict(
        T.SIMULATION_ONLY,
        T.DEPLOYMENT,
        "{a} is for simulation, and would make real sites act or report falsely; remove it",
    ),
    Conflict(
        T.POOLS_DATA,
        T.SITES_BRING_DATA,
        "{a} needs all the data in one place, but sites bring their own",
    ),
    Conflict(
        T.NEEDS_PUBLIC_SET,
        T.SITES_BRING_DATA,
        "{a} needs the public examples at every site, so the sites must share the server's dataset",
    ),
]

REFUSED_BY_TOPIC = {
    "Tasks": _TASKS,
    "Methods and their parts": _METHODS,
    "Compression, attacks and transforms": _UPDATES,
    "Unlike networks and topologies": _NETWORKS,
    "Time": _TIME,
    "Privacy": _PRIVACY,
    "Secure aggregation": _SECURE_AGGREGATION,
    "Deployment": _DEPLOYMENT,
}
REFUSED = [conflict for conflicts in REFUSED_BY_TOPIC.values() for conflict in conflicts]
"""A run that has both traits of one of these is refused before training."""

STAYS_OFF = [
    Conflict(T.TRADES_BITS, T.FLOWER_CLIENT, "a client of Flower's takes its own steps"),
    Conflict(T.TRADES_BITS, T.EXAMPLE_PRIVACY, "DP-SGD takes its own steps"),
    Conflict(T.CPU_KERNELS, T.NO_CHANNELS_LAST, "it needs a model that takes channels-last"),
    Conflict(T.STACKS, T.NO_CHANNELS_LAST, "it needs a model that takes channels-last"),
    Conflict(T.STACKS, T.SEQUENCES, "a stack takes neither sequences nor dictionaries"),
    Conflict(T.STACKS, T.ARRAY_TARGETS, "a stack takes one row of targets for each example"),
    Conflict(T.STACKS, T.MICRO_BATCHES, "micro-batches ask for less at a time, not more"),
    Conflict(T.STACKS, T.NOT_STACKABLE, "{b} does not declare itself stackable"),
    Conflict(T.STACKS, T.UNLIKE_NETWORKS, "a stack holds copies of one network"),
    Conflict(T.LANES, T.UNLIKE_NETWORKS, "the lanes hold copies of one network"),
    Conflict(T.LANES, T.STACKS, "the clients train in stacks"),
    Conflict(T.LANES, T.EXAMPLE_PRIVACY, "DP-SGD takes its own steps"),
    Conflict(T.LANES, T.NOT_REPLAYABLE, "{b} does not declare itself replayable"),
    Conflict(T.LANES, T.OWN_RUN_ROUND, "{b} has its own run_round"),
    Conflict(
        T.GRAPHS,
        T.UNEQUAL_LENGTHS,
        "a graph needs batches of one shape, and these texts differ in length",
    ),
    Conflict(
        T.EXACT_GRAPHS,
        T.ADAPTIVE_STEPS,
        "the form of Adam that a graph can hold rounds differently; runtime.fast takes it",
    ),
]
"""The first trait is a speed option. With the second trait it stays off, with a warning."""


def conflict_of(first: T, second: T) -> Conflict:
    """The table's row for those two traits."""
    return next(each for each in REFUSED if (each.first, each.second) == (first, second))


def first_clash(declarations: Iterable[Declaration], table: Sequence[Conflict]) -> Clash | None:
    """The first conflict of the table whose traits are both declared."""
    holders: dict[T, Declaration] = {}
    for declaration in declarations:
        holders.setdefault(declaration.trait, declaration)
    for conflict in table:
        if conflict.first in holders and conflict.second in holders:
            first, second = holders[conflict.first], holders[conflict.second]
            return Clash(first.key, conflict.explain(first.name, second.name))
    return None
