"""`export`: a file that runs without this package. It is checked before it is put in place."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor

from clients.faults import describe_error
from clients.outputs import logits_of
from clients.tasks.targets import widened
from flwr_baselines.assembly.building.examples import prepared
from flwr_baselines.errors import InputError, RunError
from flwr_baselines.host import extras
from flwr_baselines.models import libraries
from flwr_baselines.storage.checkpoints import serialise
from flwr_baselines.trained.card import facts_for_programs, model_card
from flwr_baselines.trained.for_transformers import write_folder
from flwr_baselines.trained.graph import WholeModel
from flwr_baselines.trained.model import Predictor
from flwr_baselines.trained.predictions import staged

FACTS = "flwr_baselines.json"
"""The name of the metadata entry in which an exported file lists its classes and columns."""

_TRACED_WITH, _CHECKED_WITH = 2, (1, 5)
_TOLERANCE = 1e-3

Exported = Callable[[Tensor], Tensor]
"""The written file, loaded again."""


def export_model(predictor: Predictor, form: str, out: Path) -> Path:
    """Export the model, and return the path of its model card.

    The card lies beside an exported file, or inside an exported folder.
    """
    is_folder = form in ("peft", "hf")
    card = out / "README.md" if is_folder else out.with_name(f"{out.name}.md")
    with staged(*([out] if is_folder else [out, card])) as stage, torch.no_grad():
        whole = WholeModel(predictor).eval()
        try:
            with _quiet():
                if is_folder:
                    difference = write_folder(predictor, form, stage / out.name)
                else:
                    exported = _WRITERS[form](predictor, whole, stage / out.name, form)
                    difference = max(
                        _difference(predictor, whole, exported, n) for n in _CHECKED_WITH
                    )
        except (InputError, OSError):
            raise
        except Exception as error:  # An exporter may raise any exception for such a model.
            cause = describe_error(error.__cause__ or error).partition("\n")[0]
            raise RunError(f"this model cannot be exported as {form}: {cause}") from error
        if not difference <= _TOLERANCE:
            cause = "does its forward pass branch on its inputs, or draw random numbers?"
            if form == "peft":
                cause = "its base is not the published one, so take --format hf"
            raise RunError(
                f"exported as {form}, the model's outputs are off by {difference:.2g}, so nothing "
                f"is written; {cause}"
            )
        text = model_card(predictor, whole.sample(1)[0], form, out.name, difference)
        (stage / card.relative_to(out.parent)).write_text(text, "utf-8")
    return card


def _difference(predictor: Predictor, whole: WholeModel, exported: Exported, count: int) -> float:
    """The largest difference between the export's outputs and those of the run's model.

    If the outputs exceed 1, the difference is relative to the largest output.
    """
    given, raw = whole.sample(count)
    wanted, found = predictor.meaning.values(predictor.outputs(raw)), exported(given).double()
    if found.shape != wanted.shape:
        return float("inf")
    return float(((found - wanted).abs().max() / wanted.abs().max().clamp(min=1)).nan_to_num(1e9))


def _traced(whole: WholeModel) -> torch.export.ExportedProgram:
    any_number = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(whole, (whole.sample(_TRACED_WITH)[0],), dynamic_shapes=any_number)


def _write_torch(predictor: Predictor, whole: WholeModel, file: Path, form: str) -> Exported:
    facts = {FACTS: json.dumps(facts_for_programs(predictor))}
    with file.open("wb") as stream:
        torch.export.save(_traced(whole), stream, extra_files=facts)
    with file.open("rb") as stream:
        return torch.export.load(stream).module()


def _write_onnx(predictor: Predictor, whole: WholeModel, file: Path, form: str) -> Exported:
    runtime, *_ = (extras.require(n, "--format") for n in ("onnxruntime", "onnx", "onnxscript"))
    program = torch.onnx.export(
        whole,
        (whole.sample(_TRACED_WITH)[0],),
        dynamic_shapes=({0: "N"},),
        input_names=["inputs"],
        output_names=[predictor.meaning.output_name],
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold the paths of the source files.
    program.model.metadata_props[FACTS] = json.dumps(facts_for_programs(predictor))
    file.write_bytes(program.model_proto.SerializeToString())
    session = runtime.InferenceSession(file.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda given: torch.from_numpy(session.run(None, {"inputs": given.numpy()})[0])


def _write_for_library(predictor: Predictor, whole: WholeModel, file: Path, form: str) -> Exported:
    model, config = predictor.model, predictor.config.model
    if not config.name.startswith(f"{form}:"):
        raise InputError(f"--format {form} is for {form}:NAME, and this model is {config.name}")
    if not isinstance(model, libraries.LibraryModel) or config.head == "etf":
        raise InputError(f"this model's head is not one of {form}'s; take --format onnx or torch")
    file.write_bytes(
        serialise({n: t.clone() for n, t in libraries.under_library_names(model).items()})
    )
    network = libraries.library_network(config.name, predictor.spec.classes).eval()
    network.load_state_dict(load(file.read_bytes()))

    def exported(given: Tensor) -> Tensor:
        is_raw = predictor.preprocessing.input_kind == "pixels"
        inputs = prepared(given.numpy(), predictor.prepare, given.device) if is_raw else given
        return predictor.meaning.values(widened(logits_of(network, inputs)))

    return exported


_WRITERS = {
    "onnx": _write_onnx,
    "torch": _write_torch,
    "timm": _write_for_library,
    "torchvision": _write_for_library,
}


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters' warnings about their internals. The export is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
