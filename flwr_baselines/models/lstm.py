"""The character model of Reddi et al. 2021: an embedding of 8, and two LSTM layers of 256."""

import torch
from torch import Tensor, nn

from clients.batch import Inputs
from flwr_baselines.models.classifier import Classifier

_EMBEDDING, _HIDDEN = 8, 256


class _Reader(nn.Module):
    def __init__(self, vocabulary: int, per_token: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, _EMBEDDING)
        self.lstm = nn.LSTM(_EMBEDDING, _HIDDEN, num_layers=2, batch_first=True)
        self.per_token = per_token

    def forward(self, inputs: Inputs) -> Tensor:
        """Returns the state after each token or, unless `per_token`, after the last real token.

        Padding follows the real tokens, so it does not affect their states.
        """
        tokens = inputs["input_ids"] if isinstance(inputs, dict) else inputs
        states: Tensor = self.lstm(self.embedding(tokens))[0]
        if self.per_token:
            return states
        real = inputs["attention_mask"] > 0 if isinstance(inputs, dict) else tokens > 0
        places = torch.arange(tokens.shape[1], device=tokens.device)
        last = (places * real).amax(1, keepdim=True)
        return (states * (places == last).unsqueeze(-1)).sum(1)


def lstm(classes: int, vocabulary: int, per_token: bool) -> Classifier:
    return Classifier(_Reader(vocabulary, per_token), _HIDDEN, classes)
