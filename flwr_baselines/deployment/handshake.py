"""Defines the handshake: a client's hello, the server's terms, and the checks on both."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from clients.compatibility.traits import Declaration, Trait
from flwr_baselines.assembly.building.inherited import inherited_encoding, inherited_normalisation
from flwr_baselines.assembly.building.method import find_method, import_paths, settle
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.assembly.refusals import declarations
from flwr_baselines.assembly.refusals.conflicts import RunTraits
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Rule
from flwr_baselines.config.loader import building, flatten
from flwr_baselines.config.schema import Config, rule_of
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import (
    TRAIN,
    Dataset,
    Depth,
    Format,
    Moments,
    statistics,
)
from flwr_baselines.datasets.common.encoding import Encoding, Profile
from flwr_baselines.datasets.common.names import in_class_order, unify
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.datasets.images.conform import relabel
from flwr_baselines.datasets.images.decoding import MAX_SIDE
from flwr_baselines.errors import InputError, RunError, suggest
from flwr_baselines.host import terminal
from flwr_baselines.version import VERSION

_log = logging.getLogger(__name__)

# Keys of Flower's dictionaries.
QUESTION, HELLO, VERDICT, TERMS, KEEP = "question", "hello", "refusal", "terms", "keep_versions"
STATE_HASH, DECLINES, WITHHELD = "state_sha256", "declines", "withheld"
FINAL_MODEL = "final_model"
IN_USE = "is in use by another process"

_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Channels = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Classes = Annotated[list[str], Field(max_length=100_000)]
_Sum = Annotated[int, Field(ge=-(2**300), le=2**300)]
_Run = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
_Rules = Annotated[int, Field(ge=rules.FIRST, le=rules.LATEST)]


class Question(BaseModel):
    """The server's request for a hello, which says what the client should report."""

    data_rules: _Rules = rules.LATEST
    form: Format | None = None
    """The format in which to describe the site's images. None means their own format."""
    run: _Run | None = None
    """The run whose stored client states the site should list."""


class Description(BaseModel):
    """Describes a site's own data, using only aggregate statistics and names."""

    classes: _Classes
    size: tuple[_Side, _Side]
    moments: Annotated[list[tuple[_Sum, _Sum, _Sum]], Field(min_length=1, max_length=4)]
    depth: Depth | None = None
    sizes: list[tuple[int, int, int]] = []
    """(height, width, count) for each size of the site's training images."""
    untrained: list[str] = []
    """The classes that the site evaluates on but has no training examples of."""
    profile: Profile | None = None

    @classmethod
    def blank(cls) -> "Description":
        """Returns the description for a site that reveals nothing about its data."""
        return cls(classes=[], size=(1, 1), moments=[(0, 0, 0)])

    @property
    def is_blank(self) -> bool:
        return self == self.blank()

    @classmethod
    def of(cls, dataset: Dataset) -> "Description":
        trained = dataset.labels[dataset.uses == TRAIN]
        seen = set(range(len(dataset.classes)) if dataset.encoding else trained.tolist())
        facts = {n: getattr(dataset, n) for n in ("classes", "size", "moments", "depth", "profile")}
        facts["sizes"] = dataset.sizes or [(*dataset.size, len(trained))]
        facts["untrained"] = [name for k, name in enumerate(dataset.classes) if k not in seen]
        return cls(**facts)

    @property
    def form(self) -> Format:
        return Format(self.size, len(self.moments), self.depth)


class Holding(BaseModel):
    """What a client trains on. It must stay the same for the whole run."""

    examples: Annotated[int, Field(ge=1, le=10**9)]
    sha256: str
    own: Description | None
    tested: bool
    """Whether the client has a test share."""
    name: Annotated[str, Field(max_length=100)] | None = None
    """The name that the site wants to have in the run's files."""


class Hello(BaseModel):
    client_id: int
    instance: str
    """Distinguishes a process that reconnects from a second process that claims the same id."""
    version: str
    settings: dict[str, Any]
    code: dict[str, str]
    holding: Holding
    states: list[int] = []
    """The rounds for which the client has a stored state."""


class Terms(BaseModel):
    """The classes, format and normalisation with which the server and all sites read their data."""

    run: _Run
    """Names the folder of this run's state at each site."""
    classes: _Classes
    size: tuple[_Side, _Side]
    channels: _Channels
    mean: list[float]
    std: list[float]
    # A sites.json of format 1 lacks the fields below.
    data_rules: _Rules = rules.FIRST
    depth: Depth | None = None
    moments: Moments | None = None
    """The pixel moments of all sites' images. `augment: true` uses them to detect grey images."""
    encoding: Encoding | None = None
    noise_sizes: list[int] = []
    """Each client's size, under label noise: a client's random draws follow earlier clients'."""
    base_sha256: str | None = None
    """The hash of the base model, if every party loads that model for itself."""

    @classmethod
    def of(cls, dataset: Dataset, run: str) -> "Terms":
        names = ("classes", "size", "channels", "mean", "std", "depth", "moments", "encoding")
        facts = {name: getattr(dataset, name) for name in names}
        return cls(run=run, data_rules=rules.in_force(), **facts)

    @classmethod
    def agreed(cls, sites: Sequence[Description], test: Dataset | None, run: str) -> "Terms":
        """Returns the terms that pooling the sites' data would give.

        The sites must have described their data in their `common_form`.
        """
        moments = np.sum([np.array(site.moments, object) for site in sites], axis=0).tolist()
        mean, std = statistics(moments)
        form = common_form(sites, test, sites[0].size)
        targets = (pair for s in sites if s.profile for pair in s.profile.targets.items())
        for name in sorted({name for name, summary in targets if summary.withheld}):
            _log.warning(
                "The target %s is read as numbers, since its values do not look like classes at "
                "every site. If they are classes, set task to classification.",
                printable(name),
            )
        classes = form.encoding.outputs if form.encoding else _common_classes(sites, test)
        pooled = Dataset.empty(classes, sites[0].size, len(moments), form.encoding)
        return cls.of(replace(pooled, mean=mean, std=std, moments=moments, depth=form.depth), run)

    @classmethod
    def stated(cls, encoding: Encoding, run: str) -> "Terms":
        """Returns the terms for a table whose encoding is given in advance."""
        return cls.of(Dataset.empty(encoding.outputs, (1, 1), 1, encoding), run)

    @property
    def form(self) -> Format:
        return Format(self.size, self.channels, self.depth, self.encoding)

    def inheriting(self, saved: Preprocessing | None) -> "Terms":
        """Returns these terms with the preprocessing saved with the run's initial weights."""
        if saved is None:
            return self
        changes: dict[str, Any] = {}
        if encoding := inherited_encoding(saved, self.encoding):
            changes = {"encoding": encoding, "classes": encoding.outputs}
        if encoding is None or encoding.inputs == "pixels":
            changes |= inherited_normalisation(saved, self.channels)
        return self.model_copy(update=changes)

    def apply(self, dataset: Dataset | None) -> Dataset:
        """Applies the agreed labels and normalisation to a dataset in the agreed format."""
        # Stored runs have the hash of an empty dataset with exactly these class names.
        named = self.classes if self.encoding else []
        own = dataset or Dataset.empty(named, self.size, self.channels, self.encoding)
        own = own if self.encoding else relabel(own, self.classes)
        moments = self.moments or own.moments
        return replace(own, mean=self.mean, std=self.std, moments=moments, depth=self.depth)


def common_form(
    sites: Sequence[Description], test: Dataset | None, size: tuple[int, int] | None
) -> Format:
    """Returns the format that all sites convert their data to.

    The size is `size`, or else the most common size. Images are in colour if any party's are, and
    have enough bits for every party.
    """
    counts: Counter[tuple[int, int]] = Counter()
    for height, width, count in (each for site in sites for each in site.sizes):
        counts[height, width] += count
    forms = [each.form for each in (*sites, test) if each is not None]
    if len(channels := {form.channels or 1 for form in forms} - {1}) > 1:
        raise RunError("the sites' images differ in their number of channels")
    depth = Depth.joint(form.depth for form in forms)
    try:
        encoding = common_encoding([each.profile for each in (*sites, test) if each is not None])
    except ValueError as error:
        raise InputError(f"the sites' data cannot be pooled: {printable(error)}") from None
    return Format(size or counts.most_common(1)[0][0], max(channels, default=1), depth, encoding)


def common_encoding(profiles: Sequence[Profile | None]) -> Encoding | None:
    known = [profile for profile in profiles if profile is not None]
    if known and len(known) < len(profiles):
        raise ValueError(
            "some have images with classes, and others other data or targets; set `task`"
        )
    return Encoding.of(known) if known else None


def _common_classes(sites: Sequence[Description], test: Dataset | None) -> list[str]:
    meaning, notes = unify([each.classes for each in (*sites, test) if each is not None])
    for note in notes:
        _log.warning("%s", note)
    trained = {meaning[name] for site in sites for name in {*site.classes} - {*site.untrained}}
    for client_id, site in enumerate(sites):
        for name in (name for name in site.untrained if meaning[name] not in trained):
            problem = f"has the class {printable(name)}, of which no site has training images"
            raise InputError(f"client {client_id} {problem}; {printable(suggest(name, trained))}")
    return in_class_order(meaning.values())


def require_deployable(config: Config) -> None:
    with building(config):
        deployed = Declaration(Trait.DEPLOYMENT, "deployment", "deployment")
        settled = settle(config, find_method(config.strategy.name))
        RunTraits().add(declarations.of_config(settled), [deployed])


def shared_settings(config: Config) -> dict[str, Any]:
    """The part of a config that decides what a client computes."""
    flat = flatten(settle(config, find_method(config.strategy.name)))
    keys = [key for key in flat if Rule.SITES_AGREE in rule_of(key)]
    if config.laid_out_for_rounds:
        keys.append("rounds")
    return {key: flat[key] for key in keys}


def code_hashes(config: Config) -> dict[str, str]:
    """Returns the hashes of the user's modules that the run depends on.

    A dataset's module is left out, because a site with its own data does not need it.
    """
    paths = import_paths(config, with_data=False)
    for path in paths:
        plugins.resolve(path, path)
    return {name: plugins.file_sha256(file) for name, file in plugins.source_files(paths).items()}


def share_sha256(shared: Experiment) -> str:
    dataset = shared.dataset
    inherited = repr([dataset.mean, dataset.std]) if dataset.is_inherited else ""
    return hashlib.sha256(
        (dataset.sha256 + shared.partition_sha256 + inherited).encode()
    ).hexdigest()


def mismatch(hello: Hello, settings: Mapping[str, Any], code: Mapping[str, str]) -> str | None:
    """Returns how the client's version, config or code differs from the server's, or None."""
    if hello.version != VERSION:
        return f"it runs flwr-baselines {hello.version}, and the server {VERSION}"
    if keys := _differing(theirs := hello.settings, settings):
        each = (f"{k} is {theirs.get(k)}, but {settings.get(k)} on the server" for k in keys)
        return f"its config differs: {'; '.join(each)}"
    if modules := _differing(hello.code, code):
        return f"its module {', '.join(modules)} differs from the server's"
    return None


def _differing(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    return [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]


def printable(text: object) -> str:
    """Makes text from a peer safe to print on one line of a terminal."""
    return terminal.printable(str(text)[:500])
