"""The server's side of a deployment: it admits the sites and agrees the run's terms with them."""

import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from clients import StateStore
from clients.compatibility.table import conflict_of
from clients.compatibility.traits import Trait
from flwr_baselines import registry
from flwr_baselines.assembly.building.data import (
    DataSource,
    normalised,
    read_dataset,
    remembering_datasets,
    require_as_stated,
)
from flwr_baselines.assembly.building.inherited import preprocessing_with
from flwr_baselines.assembly.experiment import Experiment, OwnData, assemble
from flwr_baselines.assembly.refusals.checks import needs_server_set
from flwr_baselines.config.loader import building
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import Dataset, Format
from flwr_baselines.deployment import handshake
from flwr_baselines.deployment.handshake import (
    Description,
    Hello,
    Holding,
    Question,
    Terms,
    require_deployable,
)
from flwr_baselines.deployment.id_ranges import format_ids
from flwr_baselines.deployment.remote import Remote, in_thread
from flwr_baselines.deployment.roster import Roster
from flwr_baselines.deployment.secret import secret_in
from flwr_baselines.errors import InputError, KeyProblem, RunError
from flwr_baselines.runtimes.backends import Backend
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.runtimes.simulation import LocalPool, Simulation
from flwr_baselines.storage.files import to_json, write_whole
from flwr_baselines.storage.folder import FORMAT, RunFolder
from partitions import Partition
from strategies import TensorStrategy

_log = logging.getLogger(__name__)


class ServerAlone(Backend):
    """Rebuilds a deployed run without its sites, from the server's own data and sites.json."""

    where = "at other sites"

    def __init__(self, config: Config, folder: RunFolder | None) -> None:
        require_deployable(config)
        self._config = config
        # Checkpoint every round, because repeating a round may reveal more than ε accounts for.
        is_guarded = config.privacy.is_on or config.secure_aggregation
        self.checkpoint_every = 1 if is_guarded else config.checkpoint.every
        self._terms: Terms | None = None
        self._holdings: list[Holding] = []
        if folder is not None and folder.sites_file.exists():
            sites = folder.sites()
            self._terms = Terms.model_validate(sites["terms"])
            self._holdings = [Holding.model_validate(each) for each in sites["clients"]]

    def assemble(
        self, config: Config, device: torch.device, stored: Partition | None
    ) -> Experiment:
        assert self._terms is not None
        with remembering_datasets():
            return self._assemble_on(self._terms, self._own_data(), device, stored)

    def sites_rules(self) -> int | None:
        return self._terms.data_rules if self._terms else None

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder) -> Iterator[Runtime]:
        yield self._own_runtime(experiment, folder)

    def _own_data(self) -> Dataset | None:
        with building(self._config):
            return read_dataset(DataSource.of(self._config))

    def _own_runtime(self, experiment: Experiment, folder: RunFolder) -> Runtime:
        engine, data, store = experiment.engine, experiment.data, StateStore(folder.client_states)
        return Simulation(engine, data, experiment.server.uplink, LocalPool(engine, data), store)

    def _assemble_on(
        self, terms: Terms, data: Dataset | None, device: torch.device, stored: Partition | None
    ) -> Experiment:
        config = self._config
        if data is not None and len(data.labels):
            return self._with_holdings(assemble(config, device, stored))
        with building(config):
            source = DataSource.of(config)
            dataset = normalised(terms.apply(read_dataset(source, terms.form, warns=False)), source)
            require_as_stated(dataset, config.data)
        return self._with_holdings(assemble(config, device, stored, own=OwnData(dataset, {})))

    def _with_holdings(self, experiment: Experiment) -> Experiment:
        own = [k for k, holding in enumerate(self._holdings) if holding.own is not None]
        tested = any(holding.tested for holding in self._holdings)
        names = {k: each.name for k, each in enumerate(self._holdings) if each.name}
        return replace(experiment, with_own_data=own, sites_tested=tested, stated_names=names)


class Deployed(ServerAlone):
    """The backend of a live deployment: it gathers the sites and runs rounds with them.

    `listen(clients)` starts the transport that feeds the roster. It is called once the config has
    been checked.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder | None,
        roster: Roster,
        listen: Callable[[int], None],
    ) -> None:
        super().__init__(config, folder)
        self._roster, self._listen = roster, listen
        self._listening = False
        self._shared: Experiment | None = None
        self._strategy: TensorStrategy | None = None

    @remembering_datasets()
    def assemble(
        self, config: Config, device: torch.device, stored: Partition | None
    ) -> Experiment:
        data = self._own_data()
        self._roster.question = Question(data_rules=rules.in_force())
        if data is not None and len(data.labels):
            self._shared = experiment = assemble(config, device, stored)
            self._config = experiment.config
            self._terms = self._terms or Terms.of(experiment.dataset, uuid.uuid4().hex)
            if not self._holdings:
                self._gather()
            return self._with_holdings(experiment)
        if self._terms is None and (file := config.data.encoding):
            from flwr_baselines.datasets.tables.stated_encoding import read_encoding

            self._terms = Terms.stated(read_encoding(file), uuid.uuid4().hex)
            self._require_no_filter(self._assemble_on(self._terms, data, device, stored).strategy)
            self._gather()
        if self._terms is None:
            self._try_out(device)
            self._gather()
            self._terms = self._agree(data)
        experiment = self._assemble_on(self._terms, data, device, stored)
        self._require_no_filter(experiment.strategy)
        return experiment

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder) -> Iterator[Runtime]:
        assert self._terms is not None
        sizes, dataset = [holding.examples for holding in self._holdings], experiment.dataset
        terms = self._terms.model_copy(update={"mean": dataset.mean, "std": dataset.std})
        terms.base_sha256 = experiment.network.spec.base_sha256
        if self._config.partition.noisy_clients and terms.data_rules != rules.FIRST:
            terms.noise_sizes = sizes
        self._strategy = experiment.strategy
        if self._config.privacy.is_on and self._config.privacy.level == "client":
            secret = secret_in(folder.checkpoints, folder.has_rounds())
            experiment.server.noise_source.use_secret(secret)
        self._roster.question = Question(data_rules=terms.data_rules, run=terms.run)
        holdings = [holding.model_dump() for holding in self._holdings]
        sites = {"format": FORMAT, "terms": terms.model_dump(), "clients": holdings}
        write_whole(folder.sites_file, to_json(sites), durable=True)
        if not self._listening:
            # A resumed run also waits for every client, but continues without the absent ones.
            self._wait_for_all()
        own = self._own_runtime(experiment, folder)
        yield Remote(experiment, self._config.deployment, self._roster, terms, sizes, own)

    def _try_out(self, device: torch.device) -> None:
        """Tries the config on placeholder data, to find faults before any site is kept waiting."""
        config = self._config
        try:
            strategy = assemble(config, device, own=OwnData.stand_in(config), starts=False).strategy
        except ValueError:
            if config.model.name not in registry.IMAGE_MODELS:
                return  # Such a model may fit only the real data, which is not known yet.
            raise
        self._require_no_filter(strategy)
        if config.partition.server_per_class not in ("auto", 0):
            _log.warning(
                "partition.server_per_class takes no examples from sites that bring their own, so "
                "the weights will differ from a simulation's."
            )

    def _require_no_filter(self, strategy: TensorStrategy) -> None:
        if needs_server_set(strategy):
            with building(self._config):
                raise KeyProblem(
                    "data",
                    "the strategy needs examples of the server's own, which never come from the "
                    "test set; give the server training examples too",
                )

    def _agree(self, test: Dataset | None) -> Terms:
        """Works out the run's terms from the sites' descriptions of their data.

        The images' format is agreed first, since their statistics depend on it.
        """
        sites = [holding.own for holding in self._holdings if holding.own is not None]
        side, seconds = self._config.data.size, self._config.deployment.wait_seconds
        form = handshake.common_form(sites, test, (side, side) if side else None)
        ask = partial(self._described_in, form, time.monotonic() + seconds)
        again = {
            k: in_thread(partial(ask, k))
            for k, site in enumerate(sites)
            if site.form != replace(form, encoding=None)
        }
        sites = [again[k].result() if k in again else site for k, site in enumerate(sites)]
        with building(self._config):
            saved = preprocessing_with(self._config.model.weights)
            return Terms.agreed(sites, test, uuid.uuid4().hex).inheriting(saved)

    def _described_in(self, form: Format, deadline: float, client_id: int) -> Description:
        question = self._roster.question.model_copy(update={"form": form})
        hello = self._roster.ask_again(client_id, question, deadline)
        own = hello.holding.own if hello else None
        if own is None or (own.size, len(own.moments)) != (form.size, form.channels):
            raise RunError(
                f"client {client_id} did not bring its images to the form that the sites share "
                f"within {self._config.deployment.wait_seconds:g} s (deployment.wait_seconds)"
            )
        return own

    def _gather(self) -> None:
        everyone = range(self._config.partition.clients)
        if self._roster.shut_out:
            raise InputError(
                "--shut-out is for a run that goes on; a new run needs all of partition.clients"
            )
        if not self._wait_for_all():
            raise RunError(
                f"clients {format_ids(set(everyone) - set(self._roster.members))} did not join "
                f"within {self._config.deployment.wait_seconds:g} s (deployment.wait_seconds)"
            )
        self._holdings = [self._roster.hellos[client_id].holding for client_id in everyone]

    def _wait_for_all(self) -> bool:
        config = self._config
        with building(config):
            # Round-trip through JSON, so that the settings compare equal to a site's.
            self._settings = json.loads(json.dumps(handshake.shared_settings(config)))
            self._code = handshake.code_hashes(config)
        self._roster.open(self._objection)
        self._listen(clients := config.partition.clients)
        self._listening = True
        deadline = time.monotonic() + config.deployment.wait_seconds
        wanted = [k for k in range(clients) if k not in self._roster.shut_out]
        return self._roster.wait_until_joined(wanted, len(wanted), deadline)

    def _objection(self, hello: Hello) -> str | None:
        if reason := handshake.mismatch(hello, self._settings, self._code):
            return reason
        client_id, holding, shared = hello.client_id, hello.holding, self._shared
        if not 0 <= client_id < self._config.partition.clients:
            return f"the ids run from 0 to {self._config.partition.clients - 1}"
        if self._holdings:
            first = self._holdings[client_id]
            if (holding.sha256, holding.examples) != (first.sha256, first.examples):
                return "its data has changed since the run began"
            due = int(self._strategy.state_versions[client_id]) if self._strategy else 0
            lacks = f"it lacks its state from round {due}; give it the --state folder that it had"
            return lacks * (due not in (0, *hello.states))
        if shared is None:
            if holding.own is None:
                return "the server has no dataset to share out, so it needs --data"
            if holding.own.is_blank and not self._config.data.encoding:
                return (
                    "it sends no statistics of its data, so the server needs data.encoding, or "
                    "training examples of its own"
                )
            return None
        if holding.own is None:
            size = len(shared.engine.client(client_id).data)
            differs = (holding.sha256, holding.examples) != (handshake.share_sha256(shared), size)
            if differs and shared.dataset.is_inherited:
                return (
                    "its copy of the dataset, the partition or model.weights, which brings the "
                    "preprocessing, differs from the server's"
                )
            return "its copy of the dataset or the partition differs from the server's" * differs
        if shared.data.pooled:
            return conflict_of(Trait.POOLS_DATA, Trait.SITES_BRING_DATA).explain(
                "this method", "it"
            )
        if shared.engine.factory.kind.needs_public_set:
            conflict = conflict_of(Trait.NEEDS_PUBLIC_SET, Trait.SITES_BRING_DATA)
            return conflict.explain("this method", "it")
        if holding.own.is_blank:
            return None
        try:
            handshake.common_encoding([shared.dataset.profile, holding.own.profile])
        except ValueError as error:
            return f"its data is unlike the server's: {error}"
        strange = sorted(set(holding.own.classes) - set(shared.dataset.classes))
        targets = holding.own.profile.targets.values() if holding.own.profile else ()
        is_withheld = any(summary.withheld for summary in targets)
        if strange and shared.task.target_kind.names_classes and not is_withheld:
            return f"it has the class {strange[0]}, which the server's data lacks"
        if len(holding.own.moments) not in (1, shared.dataset.channels):
            return f"its images do not have the server's {shared.dataset.channels} channels"
        return None
