"""The clients' side of a deployment: one process that hosts one or more clients."""

import hmac
import json
import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from flwr import common
from flwr.common import Code, Scalar, Status

from clients import Client, Instruction, Layout, StateStore, Update, protocol
from clients.protocol import FROZEN, STATE_VERSION, Assignment
from clients.steps.dp_sgd import MULTIPLIER, PrivateStepper
from clients.terms import terms_in
from clients.transforms.budget import Exposure
from clients.transforms.codec import Codec
from clients.transforms.flattener import Flattener
from clients.vector import Frozen
from flwr_baselines import registry
from flwr_baselines.assembly.building.data import DataSource, read_dataset
from flwr_baselines.assembly.building.numerics import Determinism
from flwr_baselines.assembly.building.partition import site_share
from flwr_baselines.assembly.building.task import wanted_targets
from flwr_baselines.assembly.building.topology import names_a_file
from flwr_baselines.assembly.building.transforms import build_codec
from flwr_baselines.assembly.experiment import Experiment, OwnData, assemble
from flwr_baselines.config.loader import building, load_config
from flwr_baselines.config.schema import Config, DataConfig
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import TRAIN, Dataset, Format
from flwr_baselines.datasets.images.conform import uses_with_test_share, with_test_share
from flwr_baselines.deployment import handshake
from flwr_baselines.deployment.catching_up import caught_up
from flwr_baselines.deployment.disclosure import described, require_enough_rows
from flwr_baselines.deployment.frozen import FrozenShelf, FrozenWanted
from flwr_baselines.deployment.handshake import Description, Hello, Holding, Question, Terms
from flwr_baselines.deployment.masking import messages
from flwr_baselines.deployment.masking.messages import AskMasked
from flwr_baselines.deployment.masking.site_side import Masker
from flwr_baselines.deployment.outbox import Kind, Message, Outbox
from flwr_baselines.deployment.policy import Policy, Refusal
from flwr_baselines.deployment.secret import secret_in
from flwr_baselines.deployment.spending import Spending, digest_of
from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.trained.saving import save_at_site
from flwr_baselines.version import VERSION
from partitions import Share

_log = logging.getLogger(__name__)

T = TypeVar("T")
_OK = Status(Code.OK, "")
_LONGEST_NAME = 100


def default_state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "flwr-baselines"


class Site:
    """Hosts a process's clients. They share one model and one copy of the data, so take turns."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        data: Path | None,
        state: Path | None,
        policy: Policy,
        name: str | None = None,
    ) -> None:
        if name is not None and not 0 < len(name) <= _LONGEST_NAME:
            raise InputError(f"--name: a site's name has 1 to {_LONGEST_NAME} characters")
        self._name = name
        handshake.require_deployable(config)
        policy.require_allows(config)
        # Only the server simulates time, so a site needs no file of devices.
        if config.system.is_on:
            config = load_config(config, {"system.speed": 1, "system.bandwidth": None})
        if names_a_file(config.topology):  # Only the server needs the graph.
            config = load_config(config, {"topology": "ring"})
        self._config, self._device = config, device
        self._down: Codec | None = None
        self._state, self._policy = state or default_state_folder(), policy
        self.outbox = Outbox(self._state, policy, config)
        self.spending = Spending(self._state, policy, config)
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
        if self._name is not None and len(ids) > 1:
            raise InputError("--name is one client's name, so it goes with a single --id")
        if self._source is not None:
            self._holding(ids[0], None)  # Raise any refusal to disclose data now.

    def hello(self, client_id: int, instance: str, question: Question) -> Hello:
        self._follow(question.data_rules)
        return Hello(
            client_id=client_id,
            instance=instance,
            version=VERSION,
            settings=self._settings,
            code=self._code,
            holding=self._holding(client_id, question.form).model_copy(update={"name": self._name}),
            states=StateStore(self._state / question.run).versions(client_id)
            if question.run
            else [],
        )

    def act(self, client_id: int, config: dict[str, Scalar], action: Callable[[Client], T]) -> T:
        """Runs `action` as the client, under the terms in `config`.

        The terms and the other keys that are meant for the site are removed from `config`.
        """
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
            if keep:
                store.prune(client_id, [*json.loads(str(keep)), int(config[STATE_VERSION])])
            with engine.hosting(client_id, store, protocol.network_in(config)) as client:
                client.layout = protocol.holding(client.layout, held)
                determinism = Determinism(required=self._config.runtime.deterministic is True)
                return determinism.attempt(lambda: action(client))

    def fit(self, client: Client, ins: common.FitIns) -> Message[common.FitRes]:
        """Trains, or answers a question. It must be called through `act`."""
        if protocol.QUESTION in ins.config:
            self.outbox.require_allowed(Kind.ANSWER)
            reply = client.to_client().fit(ins)
            return Message(Kind.ANSWER, reply, protocol.array_names(reply.metrics, Layout({})))
        ins = replace(ins, config=dict(ins.config))
        asked = ins.config.pop(messages.KEY, None)
        if asked is None:
            self.outbox.require_allowed(Kind.UPDATE)
        if self._down is None and (config := self._config.compression).down != "none":
            self._down = build_codec(
                config, "down", Flattener.trainable(client.model, client.layout)
            )
        if self._down:
            ins = caught_up(client, self._down, ins)
        if asked is not None:
            return self._fit_masked(client, ins, AskMasked.model_validate_json(str(asked)))
        reply = self._train(client, ins)
        layout = Layout({}) if self._config.compression.up != "none" else client.layout
        return Message(Kind.UPDATE, reply, protocol.array_names(reply.metrics, layout))

    def keep_model(self, client: Client, ins: common.EvaluateIns) -> None:
        """Saves the final model, so the run's state folder can be loaded. Call through `act`."""
        assert client.store is not None and self._experiment is not None
        instruction = _instruction_in(ins, client)
        del instruction.config[handshake.FINAL_MODEL]
        version = int(instruction.config.pop(STATE_VERSION))
        (folder := RunFolder(client.store.folder)).path.mkdir(parents=True, exist_ok=True)
        names = {client.client_id: self._name} if self._name else {}
        with building(self._config):
            save_at_site(
                replace(self._experiment, stated_names=names),
                folder,
                Assignment(client.client_id, instruction, version),
            )
        _log.info("Client %d keeps the final model in %s.", client.client_id, folder.path)

    def masker(self, run: str, client_id: int) -> Masker:
        if not self._config.secure_aggregation:
            raise Refusal("this site's config has no secure_aggregation")
        return Masker(self._state / run / f"masking-{client_id}", client_id, self._policy.min_sites)

    def _fit_masked(
        self, client: Client, ins: common.FitIns, asked: AskMasked
    ) -> Message[common.FitRes]:
        assert client.store is not None and self._experiment is not None
        masker = self.masker(client.store.folder.name, client.client_id)
        plan = masker.plan(asked, int(ins.config[protocol.ROUND]))
        update = protocol.read_reply(client.client_id, self._train(client, ins), client.layout)
        fixed_point = self._experiment.server.fixed_point
        assert isinstance(update, Update) and fixed_point is not None
        share = plan.share_of([client.client_id])
        summand = fixed_point.encode(_instruction_in(ins, client), update, share, plan.clip)
        masker.mask(asked, summand)
        masked = dict(zip(messages.MASKED, map(torch.from_numpy, summand.arrays), strict=True))
        arrays, examples, metrics = replace(update, tensors={}, extras=masked).to_flower()
        reply = common.FitRes(_OK, common.ndarrays_to_parameters(arrays), examples, metrics)
        return Message(Kind.MASKED_UPDATE, reply, messages.MASKED)

    def _train(self, client: Client, ins: common.FitIns) -> common.FitRes:
        """Trains one round, after counting it against the limits and giving DP-SGD its secret."""
        if self.spending.is_counted:
            assert client.store is not None
            client_id, folder, stepper = client.client_id, client.store.folder, client.stepper
            instruction = _instruction_in(ins, client)
            state = client.store.sha256(client_id, int(ins.config[STATE_VERSION]))
            context = [folder.name, state, self._sha256, self._terms, self._settings, self._code]
            held = client.layout.held
            sha256 = digest_of(instruction, *context, isinstance(held, Frozen) and held.sha256)
            multiplier, examples = 0.0, len(client.data)
            if isinstance(stepper, PrivateStepper):
                if not all(term.per_example for term in terms_in(instruction.config)):
                    raise Refusal("this site is under DP-SGD, and a term would mix its examples")
                # Two instructions must not share their noise, or it could be subtracted.
                secret = secret_in(folder / f"privacy-{client_id}")
                stepper.noise_source.use_secret(hmac.digest(secret, sha256.encode(), "sha256"))
                sent = float(ins.config.get(MULTIPLIER, 0))
                multiplier = stepper.multiplier(examples, client.settings, sent)
            exposure = Exposure.of_example(examples, client.settings)
            self.spending.enter(client_id, folder.name, sha256, multiplier, exposure)
        return client.to_client().fit(ins)

    def _holding(self, client_id: int, form: Format | None) -> Holding:
        if self._source is None:
            assert self._experiment is not None
            client = self._experiment.engine.client(client_id)
            return Holding(
                examples=len(client.data), sha256=self._sha256, own=None, tested=bool(client.test)
            )
        share, policy, sha256 = self._own_share(client_id), self._policy, self._sha256
        if policy.send_statistics is False or self._config.data.encoding:
            description = Description.blank()
        else:
            require_enough_rows(self._own, share.train, policy.min_count)
            dataset = self._own if form is None else self._in_form(form)
            description = described(dataset, self._own, policy.min_count)
        if policy.is_stated:  # A plain hash would let the server try out guesses at the data.
            sha256 = hmac.digest(secret_in(self._state), sha256.encode(), "sha256").hex()
        tested = len(share.test) > 0 and policy.send_statistics is not False
        return Holding(examples=len(share.train), sha256=sha256, own=description, tested=tested)

    def take_frozen(self, client_id: int, ins: common.EvaluateIns) -> None:
        with self._turn:
            experiment, folder = self._on_terms(ins.config, client_id)
            self._frozen.take(ins, experiment.network, folder)

    def close(self) -> None:
        """Waits for any working client and closes the engine. Exiting inside torch would abort."""
        self._turn.acquire()
        if self._experiment is not None:
            self._experiment.engine.close()

    def _on_terms(self, config: dict[str, Scalar], client_id: int) -> tuple[Experiment, Path]:
        """Returns the experiment under the server's terms, and the folder for the run's state."""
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
        if terms.base_sha256 != self._experiment.network.spec.base_sha256:
            raise Refusal(
                f"this site's {self._config.model.name} has other weights than the server's"
            )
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
            # A file of test rows belongs to the server, so the site does not read it.
            keys = {
                k: 0 if k == "test" and isinstance(v, str) else v for k, v in stated.further.items()
            }
            names_columns = stated.target or stated.text or stated.prompt or stated.messages
            if stated.name != "none":
                kind = stated.name
            elif names_columns or wanted_targets(self._config.task) == "response":
                kind = "table"
            keys = {} if kind in ("folder", "npz") else keys
        if kind == "npz" and stated.unlabelled is not None:
            keys["unlabelled"] = stated.unlabelled
        data = DataConfig(name=kind, root=str(path), size=stated.size, **keys)
        return replace(DataSource.of(self._config), data=data, by_site=False, one_site=True)

    def _own_share(self, client_id: int) -> Share:
        config, uses = self._config, uses_with_test_share(self._own)
        rows, lots = np.arange(len(uses)), self._own.arrays.get("lot")
        return site_share(config.partition, uses, config.seed, client_id, rows, lots)


def _instruction_in(ins: common.FitIns | common.EvaluateIns, client: Client) -> Instruction:
    return Instruction.from_flower(
        common.parameters_to_ndarrays(ins.parameters), ins.config, client.layout
    )
