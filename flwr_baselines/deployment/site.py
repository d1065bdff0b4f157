"""The clients' side of a deployment: one process, which hosts one or more of them."""

import json
import logging
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from flwr import common
from flwr.client import Client as FlowerClient
from flwr.common import Code, Scalar, Status

from clients import Client, StateStore, protocol
from clients.faults import describe_error
from clients.protocol import FROZEN, STATE_VERSION
from clients.steps.dp_sgd import PrivateStepper
from clients.transforms.codec import Codec
from clients.transforms.flattener import Flattener
from flwr_baselines import registry
from flwr_baselines.assembly.building.data import DataSource, read_dataset
from flwr_baselines.assembly.building.numerics import Determinism
from flwr_baselines.assembly.building.partition import site_share
from flwr_baselines.assembly.building.transforms import build_codec
from flwr_baselines.assembly.experiment import Experiment, OwnData, assemble
from flwr_baselines.config.loader import building, load_config
from flwr_baselines.config.schema import Config, DataConfig
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import TRAIN, Dataset, Format
from flwr_baselines.datasets.images.conform import uses_with_test_share, with_test_share
from flwr_baselines.deployment import handshake
from flwr_baselines.deployment.catching_up import BEHIND, Behind, caught_up
from flwr_baselines.deployment.frozen import DELIVERY, WANTED, FrozenShelf, FrozenWanted
from flwr_baselines.deployment.handshake import Description, Hello, Holding, Question, Terms
from flwr_baselines.deployment.secret import secret_in
from flwr_baselines.errors import InputError
from flwr_baselines.version import VERSION
from partitions import Share

_log = logging.getLogger(__name__)

T = TypeVar("T")
_OK = Status(Code.OK, "")


def default_state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "flwr-baselines"


class Site:
    """Its clients share one model and one copy of the data, and so take turns."""

    def __init__(
        self, config: Config, device: torch.device, data: Path | None, state: Path | None
    ) -> None:
        handshake.require_deployable(config)
        if config.system.is_on:  # The clock is the server's, and so is any file of devices.
            config = load_config(config, {"system.speed": 1, "system.bandwidth": None})
        self._config, self._device = config, device
        self._down: Codec | None = None
        self._state = state or default_state_folder()
        self._turn, self._frozen = threading.Lock(), FrozenShelf()
        self._source = None if data is None else self._own_source(data)
        self._terms: Terms | None = None
        self._experiment: Experiment | None = None
        self._reading, self._rules = threading.Lock(), rules.LATEST
        self._read()
        with building(config):
            self._settings = handshake.shared_settings(self._config)
            self._code = handshake.code_hashes(config)

    def require_ids(self, ids: Sequence[int]) -> None:
        clients = self._config.partition.clients
        if max(ids) >= clients:
            raise InputError(
                f"--id {max(ids)}: the config has {clients} clients, 0 to {clients - 1}"
            )
        if self._source is not None and len(ids) > 1:
            raise InputError("--data is one client's data, so it goes with a single --id")

    def hello(self, client_id: int, instance: str, question: Question) -> Hello:
        self._follow(question.data_rules)
        if self._source is None:
            assert self._experiment is not None
            client, own = self._experiment.engine.client(client_id), None
            examples, tested = len(client.data), bool(client.test)
        else:
            described = self._own if question.form is None else self._in_form(question.form)
            share, own = self._own_share(client_id), Description.of(described)
            examples, tested = len(share.train), len(share.test) > 0
        return Hello(
            client_id=client_id,
            instance=instance,
            version=VERSION,
            settings=self._settings,
            code=self._code,
            holding=Holding(examples=examples, sha256=self._sha256, own=own, tested=tested),
            states=StateStore(self._state / question.run).versions(client_id)
            if question.run
            else [],
        )

    def act(self, client_id: int, config: dict[str, Scalar], action: Callable[[Client], T]) -> T:
        """Do something as that client, on the terms that `config` carries and then loses."""
        try:
            return self._act(client_id, config, action)
        except FrozenWanted:
            if not self._frozen.another_fetches():
                raise
        return self._act(client_id, config, action)

    def _act(self, client_id: int, config: dict[str, Scalar], action: Callable[[Client], T]) -> T:
        with self._turn:
            experiment, folder = self._on_terms(config, client_id)
            engine, network = experiment.engine, experiment.network
            held = self._frozen.fetch(config, network, folder) if FROZEN in config else None
            _, keep, _ = (config.pop(key, "") for key in (handshake.TERMS, handshake.KEEP, FROZEN))
            store = StateStore(folder, durable=True)
            if isinstance(engine.stepper, PrivateStepper):
                engine.stepper.noise_source.use_secret(secret_in(folder / f"privacy-{client_id}"))
            if keep:
                store.prune(client_id, [*json.loads(str(keep)), int(config[STATE_VERSION])])
            with engine.hosting(client_id, store) as client:
                client.layout = protocol.holding(client.layout, held)
                determinism = Determinism(required=self._config.runtime.deterministic is True)
                return determinism.attempt(lambda: action(client))

    def fit(self, client: Client, ins: common.FitIns) -> common.FitRes:
        if self._down is None and (config := self._config.compression).down != "none":
            self._down = build_codec(
                config, "down", Flattener.trainable(client.model, client.layout)
            )
        if self._down and protocol.QUESTION not in ins.config:
            ins = caught_up(client, self._down, ins)
        return client.to_client().fit(ins)

    def take_frozen(self, client_id: int, ins: common.EvaluateIns) -> None:
        with self._turn:
            experiment, folder = self._on_terms(ins.config, client_id)
            self._frozen.take(ins, experiment.network, folder)

    def close(self) -> None:
        """Wait for the client at work, if any: a process that exits inside torch aborts."""
        self._turn.acquire()
        if self._experiment is not None:
            self._experiment.engine.close()

    def _on_terms(self, config: dict[str, Scalar], client_id: int) -> tuple[Experiment, Path]:
        """The experiment, and the folder for the run's state."""
        terms = Terms.model_validate_json(str(config[handshake.TERMS]))
        self._follow(terms.data_rules)
        if self._source is not None and terms != self._terms:
            if terms.size != self._own.size:
                _log.warning("This site's images are resized to the run's %d×%d.", *terms.size)
            dataset = terms.apply(with_test_share(self._in_form(terms.form)))
            own = OwnData(dataset, {client_id: self._own_share(client_id)}, sizes=terms.noise_sizes)
            self._experiment = assemble(self._config, self._device, own=own, starts=False)
            self._terms = terms
        assert self._experiment is not None
        return self._experiment, self._state / terms.run

    def _follow(self, data_rules: int) -> None:
        with self._reading:
            if data_rules != self._rules:
                self._rules = data_rules
                self._read()

    def _read(self) -> None:
        with rules.following(self._rules), building(self._config):
            if self._source is None:
                experiment = assemble(self._config, self._device, starts=False)
                self._config, self._experiment = experiment.config, experiment
                self._sha256 = handshake.share_sha256(experiment)
                return
            own = read_dataset(self._source)
        if own is None or not (own.uses == TRAIN).any():
            raise InputError(f"--data: {self._source.data.root} has no training examples")
        self._own: Dataset = own
        self._sha256 = own.sha256

    def _in_form(self, form: Format) -> Dataset:
        assert self._source is not None
        if form == self._own.form:
            return self._own
        with rules.following(self._rules):
            return read_dataset(self._source, form, warns=False) or self._own

    def _own_source(self, path: Path) -> DataSource:
        if not path.exists():
            raise InputError(f"--data: there is no {path}")
        stated, keys = self._config.data, dict[str, Any]()
        kind = "folder" if path.is_dir() and not any(path.glob("*.npz")) else "npz"
        if stated.name in ("table", "leaf", "none") or stated.name.startswith(registry.HUB):
            # A file of test rows is the server's.
            keys = {
                k: 0 if k == "test" and isinstance(v, str) else v for k, v in stated.further.items()
            }
            kind = (
                stated.name
                if stated.name != "none"
                else "table"
                if stated.target or stated.text
                else kind
            )
            keys = {} if kind in ("folder", "npz") else keys
        if kind == "npz" and stated.unlabelled is not None:
            keys["unlabelled"] = stated.unlabelled
        data = DataConfig(name=kind, root=str(path), size=stated.size, **keys)
        return DataSource(data, self._config.model.name, one_site=True, task=self._config.task)

    def _own_share(self, client_id: int) -> Share:
        config, uses = self._config, uses_with_test_share(self._own)
        return site_share(config.partition, uses, config.seed, client_id, np.arange(len(uses)))


class SiteClient(FlowerClient):
    """One client of a site, as any of Flower's transports sees it."""

    def __init__(self, site: Site, client_id: int, instance: str = "") -> None:
        self._site, self.client_id = site, client_id
        self._instance = instance or uuid.uuid4().hex
        self.verdict: str | None = None
        """The server's reason for refusing this client; empty if it was let in."""

    def get_properties(self, ins: common.GetPropertiesIns) -> common.GetPropertiesRes:
        if handshake.VERDICT in ins.config:
            self.verdict = handshake.printable(ins.config[handshake.VERDICT])
            return common.GetPropertiesRes(_OK, {})
        question = Question.model_validate_json(str(ins.config.get(handshake.QUESTION, "{}")))
        hello = self._site.hello(self.client_id, self._instance, question)
        return common.GetPropertiesRes(_OK, {handshake.HELLO: hello.model_dump_json()})

    def fit(self, ins: common.FitIns) -> common.FitRes:
        try:
            result = self._site.act(self.client_id, ins.config, lambda c: self._site.fit(c, ins))
        except Exception as error:
            status = self._failure(Code.FIT_NOT_IMPLEMENTED, error)
            return common.FitRes(status, common.Parameters([], ""), 0, {})
        _log.info("Client %d has trained round %s.", self.client_id, ins.config[protocol.ROUND])
        return result

    def evaluate(self, ins: common.EvaluateIns) -> common.EvaluateRes:
        def answer(client: Any) -> Any:
            if handshake.STATE_HASH not in ins.config:
                return client.to_client().evaluate(ins)
            found = client.store.sha256(self.client_id, ins.config[STATE_VERSION])
            return common.EvaluateRes(_OK, 0.0, 0, {handshake.STATE_HASH: found})

        try:
            if DELIVERY in ins.config:
                self._site.take_frozen(self.client_id, ins)
                return common.EvaluateRes(_OK, 0.0, 0, {})
            return self._site.act(self.client_id, ins.config, answer)
        except Exception as error:
            return common.EvaluateRes(self._failure(Code.EVALUATE_NOT_IMPLEMENTED, error), 0, 0, {})

    def _failure(self, code: Code, error: Exception) -> Status:
        """Flower's only codes for a failure say "not implemented"; the message has the cause."""
        if isinstance(error, FrozenWanted | Behind):
            return Status(code, BEHIND if isinstance(error, Behind) else WANTED)
        _log.warning("Client %d has failed: %s", self.client_id, describe_error(error))
        return Status(code, describe_error(error))
