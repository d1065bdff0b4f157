"""The traits by which methods, parts, tasks and config sections may conflict."""

from dataclasses import dataclass
from enum import Enum


class Trait(Enum):
    """Each value says what has the trait. The docs' compatibility page shows these words."""

    # Tasks and data
    NO_CLASSES = "Any task but `classification`"
    NO_GROUPS = "`next_token`, `instruction`, and a task whose `partition_groups` gives none"
    NO_GENERATION = "Any task but `instruction`"
    MANY_OUTPUTS = "A task with an output for each token or pixel"
    ARRAY_TARGETS = "A task whose targets are masks or other arrays"
    TARGET_MAPS = "Targets with a value for each pixel"
    CONDENSED_OUTPUTS = (
        "`next_token`, `instruction`, masks, and any task with its own `condense_outputs`"
    )
    SEQUENCES = "Text, and dictionaries of tensors"
    UNEQUAL_LENGTHS = "Texts with a `target`"

    # What a feature needs of the task
    NEEDS_CLASSES = (
        "WSM, FedETF, FedLC, FedRS, FedNTD, CCVR, FedRoD, FedProto, FedGH, FedTGP, FedDF, FedMD, "
        "the accuracy filter, label noise, `label_flip`, `backdoor`, `evaluation.after_training`, "
        "our metrics of classes, and whatever declares `needs_classes`"
    )
    NEEDS_FEATURES = "MOON, FedDecorr, and whatever declares `needs_features`"
    NEEDS_OUTPUTS = "Any `evaluation.metrics` that is no `TextMetric`"
    NEEDS_GENERATED_TEXT = "`rouge_l`, `exact_match`, and any other `TextMetric`"
    NEEDS_OUTPUT_ROWS = "The filters `loss` and `accuracy`, and so FedCA and FedCM"
    SKEWS_BY_GROUP = "`dirichlet`, `dirichlet_per_class` and `shards`"
    MOVES_IMAGES_ONLY = "An augmentation without `with_masks`"

    # Models
    LOCAL_TENSORS = "`model.local`, as in FedBN and FedPer"
    SENDS_NO_WEIGHTS = "`local_only`, FedProto, FedGH, FedTGP and FedMD"
    FROZEN_TENSORS = "`model.freeze`, and a frozen or ETF head"
    UNLIKE_NETWORKS = "Several `model.widths` or LoRA ranks, `model.per_client`, FedRolex, FlexLoRA"
    UNLIKE_SHAPES = "Several `model.widths`, FedRolex and `model.per_client`"
    SENDS_UNLIKE_WEIGHTS = "Unlike networks whose weights are sent"
    DATA_IN_BUFFERS = "Batch norm that is sent, and any other buffer that a forward pass changes"
    DATA_IN_TENSORS = "Any tensor that a forward pass changes"
    NO_CHANNELS_LAST = "A model that does not take channels-last images"

    # Clients
    FLOWER_CLIENT = "A client that is written for Flower"
    CHANGES_STEPS = "A method with its own client, with terms or with `mu`"
    HAS_TERMS = "`strategy.terms`, and the methods that are a term"
    LOSES_TERMS = "A client with its own `loss` or `train` that does not declare `takes_terms`"
    POOLS_DATA = "`centralised`"
    READS_EXAMPLES = (
        "MimeLite, q-FFL, FedRep, APFL, pFedMe, Per-FedAvg, FedRoD, and any client that overrides "
        "a hook besides `loss` without `reads_data_in_loss_only`"
    )
    MIXES_EXAMPLES = "Batch norm that is not frozen, WSM, and terms that are not `per_example`"
    NEEDS_SGD = "SCAFFOLD, FedNova, q-FFL, and a client that declares `needs_sgd`"
    ADAPTIVE_STEPS = "A local Adam or AdamW"
    MICRO_BATCHES = "`client.micro_batches`"
    NOT_STACKABLE = "A client or a term that does not declare `stackable`"
    NOT_REPLAYABLE = "A client that declares neither `replayable` nor `stackable`"
    OWN_RUN_ROUND = "A client that overrides `run_round`"

    # Servers
    OWN_COHORT = "Flower's strategies, and any other that is no `ComposedStrategy`"
    CHOOSES_MODELS = "Flower's strategies, and any with a `client_view` or `sends_several_models`"
    HAS_VIEWS = "A strategy with its own `client_view`"
    ONE_NETWORK = "A strategy that does not declare `takes_unlike_networks`"
    MAPS_VIEWS = "FLoRA, FlexLoRA, HeteroFL, FedRolex, FedDF, and whatever takes unlike networks"
    OWN_MEAN = "IFCA, the methods for widths and topologies, FedDF, FedEx-LoRA, FLoRA and FlexLoRA"
    NO_SERVER = "DFedAvg"
    TOPOLOGY = "`topology`"
    STAR = "Any method but DFedAvg and HierFAvg, unless it declares `takes_topology`"
    NEEDS_PUBLIC_SET = "FedMD, and a client that declares `needs_public_set`"
    ASYNCHRONOUS = "FedBuff and FedAsync"
    SYNCHRONOUS = "Any method but FedBuff and FedAsync"
    POLLS = "Power-of-Choice, CCVR, IFCA, widths with batch norm, and whatever declares `polls`"
    NEEDS_LOSSES = "Oort, and a sampler that declares `needs_losses`"
    NEEDS_REWARDS = "The samplers `ucb` and `thompson`"
    FILTERS = "Any filter"
    NO_FILTER = "A strategy without a filter"
    RUNS_MODELS_ON_SERVER = "A filter that needs the server's examples"
    EXTRAS_UP = "SCAFFOLD, FedNova, MimeLite, q-FFL, and any strategy with `expected_extras`"
    UNEQUAL_CHANCES = "Any sampler but `uniform`, unless it is a method's default `weighted`"
    DRAWS_BY_SIZE = "The samplers `weighted` and `by_size`"
    WEIGHS_BY_SIZE = "The weightings `samples`, `stale` and `pdp`"
    NO_PLAIN_SUM = "Any weighting but `equal`, unless it is a method's default `samples`"
    NO_PLAIN_MEAN = "Any weighting but `samples` and `equal`"
    NEEDS_SINGLE_UPDATES = (
        "FedDyn, FedExP, and a strategy that overrides `client_view`, `observe`, `combine`, "
        "`aggregate` or `find_fault`"
    )
    SEES_UPDATES = (
        "FedDyn, FedExP, and a strategy that overrides `plan`, `client_view`, `observe`, "
        "`combine`, `aggregate`, `find_fault` or `end_of_round`"
    )

    # Sections of the config
    PRIVACY = "`privacy`, at either level"
    CLIENT_PRIVACY = "`privacy.level: client`"
    EXAMPLE_PRIVACY = "`privacy.level: example`"
    ACTS_ON_WEIGHTS = "`privacy`, `compression`, `attack`, `transforms` and `secure_aggregation`"
    SECURE_AGGREGATION = "`secure_aggregation`"
    SCORES_AFTER_TRAINING = "`evaluation.after_training`"
    COMPRESSES_UP = "`compression.up`"
    COMPRESSES_DOWN = "`compression.down`"
    ATTACK = "`attack`"
    COLLUDES = "The attacks `alie` and `ipm`"
    TRIGGER = "The attack `backdoor`"
    UNSEEN_CLIENTS = "`partition.unseen`"
    CLOCK = "`system`"
    OVER_SELECTS = "`system.over_select`"
    REAL_ARRIVALS = "`deployment.arrival: real`"
    SIMULATION_ONLY = "`attack`, `privacy.noise_cohort` and `privacy.population`"
    DEPLOYMENT = "Deployment"
    SITES_BRING_DATA = "Sites that bring their own data"

    # Options for speed
    TRADES_BITS = "`batch_clients`, `conv_kernel`, `gpu_kernels`, `precision` and `compile`"
    STACKS = "`batch_clients`"
    CPU_KERNELS = "`conv_kernel`"
    LANES = "`lanes`"
    GRAPHS = "`cuda_graphs`"
    EXACT_GRAPHS = "`cuda_graphs` without `fast`"


@dataclass(frozen=True)
class Declaration:
    """A statement that something in a run has a trait."""

    trait: Trait
    key: str
    """The config key that chose the thing with the trait. An error message names this key."""
    name: str
    """What an error message calls the thing with the trait."""
