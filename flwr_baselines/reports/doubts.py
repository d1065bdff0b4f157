"""Signs that a finished run's result should not be trusted."""

from collections.abc import Mapping, Sequence
from typing import Any

# A score where higher is better has fallen far if its drop exceeds both this amount and this share
# of its best value.
_LEAST_FALL, _SHARE_LOST = 0.1, 0.25
# A score where lower is better has fallen far if it has grown by this factor.
_GROWTH = 2


def fall_from_best(lines: Sequence[Mapping[str, Any]], selection: Mapping[str, Any]) -> str | None:
    """A warning if the last validation score is far worse than the best."""
    name, sign = selection["score"], -1 if selection["lower_is_better"] else 1
    if not (scored := [line for line in lines if line.get(name) is not None]):
        return None
    best_line = max(scored, key=lambda line: sign * line[name])
    best, last = best_line[name], scored[-1][name]
    if sign > 0:
        has_fallen = best - last > max(_LEAST_FALL, _SHARE_LOST * abs(best))
    else:
        has_fallen = last > _GROWTH * best > 0
    if not has_fallen:
        return None
    return (
        f"The run ends far below its best: {name} was {best:.3g} in round {best_line['round']}, "
        f"and is {last:.3g} in round {scored[-1]['round']}. Lower a learning rate, or take the "
        "best model."
    )


def nobody_answered(lines: Sequence[Mapping[str, Any]]) -> str | None:
    """A warning if no client has ever answered.

    A reported loss counts as an answer, because under some methods a client sends no weights.
    """
    if any(line.get("bytes_up") or "train_loss" in line for line in lines):
        return None
    return "No client has ever answered, so the model is untrained. Check the keys of `system`."
