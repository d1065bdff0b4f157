"""Scores that compare a generated answer with the response in the data."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.metrics import Metric


class TextMetric(Metric):
    """A metric of generated text, which is the mean of `compare` over the examples.

    A subclass sets `name` and implements `compare`. With such a metric, the task `instruction`
    generates an answer for each example that it scores.
    """

    @abstractmethod
    def compare(self, generated: str, reference: str) -> float:
        """Score one generated answer.

        Args:
            generated: The model's answer.
            reference: The response in the data.

        Returns:
            The answer's score.
        """

    def statistics(self, generated: Any, references: Any) -> NDArray[Any]:
        """Score some answers, and reduce the scores to an array that can be summed over clients.

        Args:
            generated: The model's answers, as a list of strings.
            references: The responses in the data, in the same order.

        Returns:
            An array of two numbers, the sum of the scores and the number of answers.
        """
        scores = list(map(self.compare, generated, references))
        return np.array([sum(scores), len(scores)], float)

    def value(self, summed: NDArray[Any]) -> float:
        return float(summed[0] / summed[1]) if summed[1] else float("nan")


class ExactMatch(TextMetric):
    """The metric `exact_match`, the share of answers that equal the response in the data.

    White space at the start and the end is ignored.
    """

    name = "exact_match"

    def compare(self, generated: str, reference: str) -> float:
        return float(generated.strip() == reference.strip())


class RougeL(TextMetric):
    """The metric `rouge_l`, ROUGE-L (Lin 2004).

    With L the length of the longest common subsequence of the words of both texts::

        score = 2L / (words in the answer + words in the response)

    As in Google's scorer, the texts are put in lower case, a word is a run of a to z and 0 to 9,
    and words are not stemmed. If the response has no such word, as in another script, a word is a
    run of any letters.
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
