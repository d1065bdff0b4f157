"""The model card of an export: what the model is, how to feed it, and how well it has scored."""

import re
from typing import Any

from torch import Tensor

from flwr_baselines.assembly.building.task import name_of
from flwr_baselines.host.terminal import printable
from flwr_baselines.storage.folder import SCORES
from flwr_baselines.storage.spreadsheets import as_markdown_text, to_markdown
from flwr_baselines.trained.model import Predictor
from flwr_baselines.version import VERSION

_MOST_LISTED = 100
_EXAMPLES = {
    "onnx": (
        "import onnxruntime\n\nsession = onnxruntime.InferenceSession(FILE)\n"
        '(outputs,) = session.run(None, {"inputs": inputs})'
    ),
    "torch": "import torch\n\noutputs = torch.export.load(FILE).module()(inputs)",
    "timm": (
        "import safetensors.torch\nimport timm\n\nmodel = timm.create_model(NAME, num_classes=N)\n"
        "model.load_state_dict(safetensors.torch.load_file(FILE))"
    ),
    "peft": (
        "import peft\nimport transformers\n\n"
        "tokenizer = transformers.AutoTokenizer.from_pretrained(FILE)\n"
        "base = transformers.KIND.from_pretrained(NAME)\n"
        "model = peft.PeftModel.from_pretrained(base, FILE)"
    ),
    "hf": (
        "import transformers\n\ntokenizer = transformers.AutoTokenizer.from_pretrained(FILE)\n"
        "model = transformers.KIND.from_pretrained(FILE)"
    ),
    "torchvision": (
        "import safetensors.torch\nimport torchvision\n\n"
        "model = torchvision.models.get_model(NAME, num_classes=N)\n"
        "model.load_state_dict(safetensors.torch.load_file(FILE))"
    ),
}


def facts_for_programs(predictor: Predictor) -> dict[str, Any]:
    facts: dict[str, Any] = {"classes": predictor.preprocessing.classes}
    if (encoding := predictor.preprocessing.encoding) and encoding.inputs == "columns":
        facts |= {"numbers": list(encoding.numbers), "categories": encoding.categories}
    elif encoding and encoding.inputs == "characters":
        facts["alphabet"] = encoding.alphabet
    return facts


def model_card(predictor: Predictor, example: Tensor, form: str, name: str, off_by: float) -> str:
    origin, model, is_whole = (
        predictor.origin,
        predictor.config.model.name,
        form in ("onnx", "torch"),
    )
    whose = "the global model" if origin.client is None else f"client {origin.client}'s own model"
    when = "" if origin.round is None else f" after round {origin.round}"
    words = {
        "NAME": ascii(model.partition(":")[2]),
        "N": str(predictor.spec.classes),
        "FILE": ascii(name),
        "KIND": "AutoModelForCausalLM" if predictor.task.target_kind.follows_text else "AutoModel",
    }
    code = re.sub(r"\b(NAME|N|FILE|KIND)\b", lambda found: words[found[0]], _EXAMPLES[form])
    outputs = predictor.meaning.about if is_whole else "the network's raw outputs"
    sections = [
        f"# {_text(name)}",
        f"{_text(model)} for {name_of(predictor.task)}, trained by {_text(origin.method)} with "
        f"flwr-baselines {VERSION}. This is {whose}{when}.",
        "\n".join(f"    {line}".rstrip() for line in code.splitlines()),
        "## Inputs",
        _inputs(predictor, example) if is_whole else _inputs_of_library(predictor),
        "## Outputs",
        f"For each example, {outputs}.{_order(predictor)}",
        *_scores(predictor),
        "## Check",
        f"On made-up inputs, this file's outputs were within {off_by:.1g} of the run's model.",
    ]
    return "\n\n".join(sections) + "\n"


def _inputs(predictor: Predictor, example: Tensor) -> str:
    shape = "×".join(["N", *map(str, example.shape[1:])])
    form = f"One {str(example.dtype).removeprefix('torch.')} tensor of {shape}, for any N"
    preprocessing, encoding = predictor.preprocessing, predictor.preprocessing.encoding
    if preprocessing.input_kind == "pixels":
        scale = ""
        if (depth := preprocessing.depth) and (depth.low, depth.high) != (0, 255):
            scale = f" A stored value of {depth.low} is 0, and one of {depth.high} is 255."
        return f"{form}: images from 0 to 255, channels last. The model normalises them.{scale}"
    if encoding is None or preprocessing.input_kind == "given":
        return f"{form}, as the training data had them."
    if encoding.inputs == "tokens":
        tokenizer = _text(predictor.config.data.tokenizer)
        return f"{form}: the token ids of {tokenizer}, filled up with -1."
    if encoding.inputs == "characters":
        return (
            f"{form}: a text's characters, filled up with -1. Those of "
            f"{_text(ascii(encoding.alphabet))} count from 2, and any other is 1."
        )
    rows = [[name, "a number"] for name in encoding.numbers]
    for name, known in encoding.categories.items():
        rows.append([name, ", ".join(f"{index}: {each}" for index, each in enumerate(known))])
    cells = [[str(place), *map(printable, row)] for place, row in enumerate(rows)]
    return (
        f"{form}: the columns below, in their own units. The model scales them. A missing number "
        "is NaN. A category is given by its index, and a missing or unknown one is -1.\n\n"
        + to_markdown([["Place", "Column", "Holds"], *cells]).rstrip()
    )


def _inputs_of_library(predictor: Predictor) -> str:
    own = predictor.preprocessing
    if predictor.reader.chats and predictor.reader.chats.has_template:
        return "A chat, as the tokenizer's `apply_chat_template` lays it out."
    if predictor.reader.chats:
        return "A prompt in the form `### Instruction:\\nPROMPT\\n\\n### Response:\\n`."
    if own.input_kind == "tokens":
        head = (
            " For a prediction, take the mean of the last hidden states over a text's tokens, and "
            "apply the linear layer in head.safetensors."
        )
        return "A text, as the tokenizer gives it." + (
            "" if predictor.task.target_kind.follows_text else head
        )
    shape = f"N×{own.channels}×{own.size[0]}×{own.size[1]}"
    if own.input_kind != "pixels":
        return f"A tensor of {shape}, as the training data had them."
    mean, std = (", ".join(f"{value:.6g}" for value in each) for each in (own.mean, own.std))
    return (
        f"A tensor of {shape}. Bring the pixels to the scale from 0 to 1, subtract the mean "
        f"({mean}) and divide by the standard deviation ({std})."
    )


def _order(predictor: Predictor) -> str:
    if not (names := predictor.preprocessing.classes):
        return ""
    more = f", and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return f" Their order is: {', '.join(map(_text, names[:_MOST_LISTED]))}{more}."


def _scores(predictor: Predictor) -> list[str]:
    """The card's section of scores.

    It is empty for a client's own model, which the run's scores do not describe.
    """
    found = {} if predictor.origin.client is not None else predictor.origin.scores
    names = [n for n in found if n == "epsilon" or (n.startswith(SCORES) and "personal" not in n)]
    rows = [[name, f"{found[name]:.4g}"] for name in names if found[name] is not None]
    return (
        ["## Scores in the run", to_markdown([["Score", "Value"], *rows]).rstrip()] if rows else []
    )


def _text(value: object) -> str:
    return as_markdown_text(printable(value))
