"""What a client says of itself, the terms that the server answers with, and the checks between."""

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
    """What a client's hello is to be about."""

    data_rules: _Rules = rules.LATEST
    form: Format | None = None
    """To describe its images in, if not their own."""
    run: _Run | None = None
    """Whose states to list."""


class Description(BaseModel):
    """A site's own data, in sums and names only."""

    classes: _Classes
    size: tuple[_Side, _Side]
    moments: Annotated[list[tuple[_Sum, _Sum, _Sum]], Field(min_length=1, max_length=4)]
    depth: Depth | None = None
    sizes: list[tuple[int, int, int]] = []
    """Each height and width that its training images come in, with their number."""
    untrained: list[str] = []
    """The classes that it only scores."""
    profile: Profile | None = None

    @classmethod
    def blank(cls) -> "Description":
        """Of a site that tells nothing of its data."""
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
    """Whether it has a test share."""
    name: Annotated[str, Field(max_length=100)] | None = None
    """What its site wants to be called in the run's files."""


class Hello(BaseModel):
    client_id: int
    instance: str
    """Tells a process that reconnects from a second one that claims the same id."""
    version: str
    settings: dict[str, Any]
    code: dict[str, str]
    holding: Holding
    states: list[int] = []
    """The rounds from which it has its state."""


class Terms(BaseModel):
    """What all parties read their data by."""

    run: _Run
    """Names the folder of this run's state at each site."""
    classes: _Classes
    size: tuple[_Side, _Side]
    channels: _Channels
    mean: list[float]
    std: list[float]
    # A sites.json of format 1 lacks the others.
    data_rules: _Rules = rules.FIRST
    depth: Depth | None = None
    moments: Moments | None = None
    """Of all images together. They decide whether `augment: true` takes them for grey."""
    encoding: Encoding | None = None
    noise_sizes: list[int] = []
    """Under label noise, each client's size: a client's draws follow on those before it."""
    base_sha256: str | None = None
    """Of a base model that every party loads for itself."""

    @classmethod
    def of(cls, dataset: Dataset, run: str) -> "Terms":
        names = ("classes", "size", "channels", "mean", "std", "depth", "moments", "encoding")
        facts = {name: getattr(dataset, name) for name in names}
        return cls(run=run, data_rules=rules.in_force(), **facts)

    @classmethod
    def agreed(cls, sites: Sequence[Description], test: Dataset | None, run: str) -> "Terms":
        """What pooling their data would give. They have described it in their `common_form`."""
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
        """Of a table whose encoding is given in advance."""
        return cls.of(Dataset.empty(encoding.outputs, (1, 1), 1, encoding), run)

    @property
    def form(self) -> Format:
        return Format(self.size, self.channels, self.depth, self.encoding)

    def inheriting(self, saved: Preprocessing | None) -> "Terms":
        """With the preprocessing of the weights that the run starts from."""
        if saved is None:
            return self
        changes: dict[str, Any] = {}
        if encoding := inherited_encoding(saved, self.encoding):
            changes = {"encoding": encoding, "classes": encoding.outputs}
        if encoding is None or encoding.inputs == "pixels":
            changes |= inherited_normalisation(saved, self.channels)
        return self.model_copy(update=changes)

    def apply(self, dataset: Dataset | None) -> Dataset:
        """A dataset of the agreed form, with the agreed labels and normalisation."""
        named = self.classes if self.encoding else []  # Stored runs have that one's hash.
        own = dataset or Dataset.empty(named, self.size, self.channels, self.encoding)
        own = own if self.encoding else relabel(own, self.classes)
        moments = self.moments or own.moments
        return replace(own, mean=self.mean, std=self.std, moments=moments, depth=self.depth)


def common_form(
    sites: Sequence[Description], test: Dataset | None, size: tuple[int, int] | None
) -> Format:
    """`size`, or else the commonest; colour if anyone has it; and the bits that all need."""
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
    """Of the user's modules, but for a dataset's, which a site with its own data does not need."""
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
    """Why that client cannot work with a server of these settings and this code."""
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
    """A peer's words, made safe for one line of a terminal."""
    return terminal.printable(str(text)[:500])
