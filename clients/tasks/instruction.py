"""Instruction tuning: next-token prediction on only the responses and their end tokens.

The loss is the mean cross-entropy over those tokens, and perplexity = exp(loss).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from clients.metrics import Metric
from clients.scoring import Tally
from clients.tasks.next_token import NextToken

# A scored example is one row: its number of tokens, of right tokens, and its summed loss. Any
# generated tokens follow these three sums, padded with −1.
_SUMS = 3


class InstructionTuning(NextToken):
    """The task `instruction`, which trains a language model to give responses to prompts.

    It is next-token prediction in which only the responses and their end tokens count. The scores
    are `loss`, which is the main score, and `perplexity`. With a `TextMetric`, the task also
    generates answers and scores them.

    Args:
        max_new_tokens: The most tokens in an answer that is generated for a score or by `predict`.
    """

    targets = "response"
    main_score = "loss"

    end_token = 0
    decode: Callable[[Sequence[int]], str] = staticmethod(str)
    """The function that turns tokens into text.

    A run sets both this and `end_token` from its tokenizer.
    """

    def __init__(self, max_new_tokens: Annotated[int, Field(ge=1, le=100_000)] = 128) -> None:
        self.max_new_tokens = max_new_tokens

    def tally_examples(
        self, rows: Tensor, labels: Tensor, sizes: list[int], metrics: Sequence[Metric]
    ) -> list[Tally]:
        first, *rest = super().tally_examples(rows[:, :_SUMS], labels, sizes, ())
        generated = self.generated_texts(rows)
        references = self.references(labels) if generated else []
        statistics = {m.name: m.statistics(generated, references) for m in metrics}  # type: ignore[arg-type]
        return [replace(first, statistics=statistics), *rest]

    def scores_of_tally(self, tally: Tally) -> dict[str, float]:
        scores = super().scores_of_tally(tally)
        return {name: scores[name] for name in ("loss", "perplexity")}

    def generated_texts(self, rows: Tensor) -> list[str]:
        """Decode the answers in the rows of scored examples. Empty if none were generated."""
        tokens = rows[:, _SUMS:].cpu().long().numpy()
        return [self.decode(row[row >= 0].tolist()) for row in tokens] if tokens.size else []

    def references(self, labels: Tensor) -> list[str]:
        """Decode each example's last response, as far as it fits into the context window."""
        responses = (row[last_response(row)].tolist() for row in labels.cpu().numpy())
        return [self.decode([t for t in own if t != self.end_token]) for own in responses]

    def prompts(self, inputs: Tensor, labels: Tensor) -> list[list[int]]:
        """The tokens before each example's last response."""
        rows = zip(inputs.cpu().numpy(), labels.cpu().numpy(), strict=True)
        return [tokens[: last_response(own).start + 1].tolist() for tokens, own in rows]


def last_response(labels: np.ndarray) -> slice:
    """Return the positions of the last response, which is the last run of labels that are ≥ 0."""
    end = int(np.flatnonzero(labels >= 0)[-1]) + 1
    before = np.flatnonzero(labels[:end] < 0)
    return slice(int(before[-1]) + 1 if len(before) else 0, end)
