"""Scores that compare a generated answer with the response in the data."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.metrics import Metric


class TextMetric(Metric):
    """The mean of `compare` over the examples. It makes the task `instruction` generate text."""

    @abstractmethod
    def compare(self, generated: str, reference: str) -> float:
        """The score of one answer."""

    def statistics(self, generated: Any, references: Any) -> NDArray[Any]:
        """The summed score and the number of answers, from two lists of texts."""
        scores = list(map(self.compare, generated, references))
        return np.array([sum(scores), len(scores)], float)

    def value(self, summed: NDArray[Any]) -> float:
        return float(summed[0] / summed[1]) if summed[1] else float("nan")


class ExactMatch(TextMetric):
    """The share of answers that equal the response, apart from spaces at their ends."""

    name = "exact_match"

    def compare(self, generated: str, reference: str) -> float:
        return float(generated.strip() == reference.strip())


class RougeL(TextMetric):
    """ROUGE-L (Lin 2004): 2L / (the words of both), where L is their longest common subsequence.

    As in Google's scorer, a word is a run of a to z and 0 to 9 in lower case, and is not stemmed.
    A response without any such word, as in another script, is compared by runs of any letters.
    """

    name = "rouge_l"

    def compare(self, generated: str, reference: str) -> float:
        word = "[a-z0-9]+" if re.search("[a-z0-9]", reference.lower()) else r"\w+"
        said, wanted = (re.findall(word, text.lower()) for text in (generated, reference))
        return 2 * _longest_common(said, wanted) / max(len(said) + len(wanted), 1)


def _longest_common(first: Sequence[str], second: Sequence[str]) -> int:
    lengths = [0] * (len(second) + 1)
    for word in first:
        before, lengths = lengths, [0]
        for place, other in enumerate(second):
            lengths.append(
                before[place] + 1 if word == other else max(before[place + 1], lengths[-1])
            )
    return lengths[-1]
