"""Greedy text generation: the likeliest token, again and again, up to the end token."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from clients.batch import Inputs
from clients.examples import Examples, own_rows
from clients.features import evaluating
from clients.outputs import logits_of
from clients.scoring import Scoring
from clients.tasks.instruction import InstructionTuning


@torch.no_grad()
def generate(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    prepare: Callable[[Tensor], Inputs],
    most_tokens: int,
    end_token: int,
) -> list[list[int]]:
    """Continue each prompt greedily.

    A model with a method `continue_prompts(prompts, most_tokens, end_token)` does that itself,
    which lets it keep a cache. Any other model is run on the whole text again for each token.

    Args:
        model: A model that gives a row of logits for each token.
        prompts: The tokens of each prompt.
        prepare: Turns a batch of tokens into the model's inputs.
        most_tokens: The largest number of tokens in an answer.
        end_token: The token that ends an answer.

    Returns:
        The tokens of each answer, without the end token.
    """
    with evaluating(model):
        if own := getattr(model, "continue_prompts", None):
            answers: list[list[int]] = own(prompts, most_tokens, end_token)
            return answers
        return [_plainly(model, each, prepare, most_tokens, end_token) for each in prompts]


def _plainly(
    model: nn.Module,
    prompt: Sequence[int],
    prepare: Callable[[Tensor], Inputs],
    most_tokens: int,
    end_token: int,
) -> list[int]:
    device, answer = next(model.parameters()).device, list[int]()
    while len(answer) < most_tokens:
        inputs = prepare(torch.tensor([[*prompt, *answer]]).to(device))
        if (token := int(logits_of(model, inputs)[0, -1].argmax())) == end_token:
            break
        answer.append(token)
    return answer


def with_answers(rows: Tensor, model: nn.Module, examples: Examples, scoring: Scoring) -> Tensor:
    """Append each example's generated answer to its row of scores, if a metric needs answers."""
    task = examples.task
    if not isinstance(task, InstructionTuning) or not scoring.metrics:
        return rows
    answers = torch.full((len(examples), task.max_new_tokens), -1, dtype=rows.dtype)
    indices, prepare = torch.tensor(own_rows(examples)), examples.prepare or Tensor.long
    for places in torch.arange(len(examples)).split(scoring.batch_size):
        own = indices[places].tolist()
        prompts = task.prompts(examples.inputs[own], examples.labels[own])
        found = generate(model, prompts, prepare, task.max_new_tokens, task.end_token)
        for place, tokens in zip(places.tolist(), found, strict=True):
            answers[place, : len(tokens)] = torch.tensor(tokens)
    return torch.cat([rows, answers.to(rows.device)], dim=1)
