"""How a score is shown: an accuracy in percent, and any other as it is."""


def scale_of(score: str) -> int:
    # The name of a width or a network may follow, as in test_accuracy_lenet.
    return 100 if score.endswith(("accuracy", "attack_success")) or "_accuracy_" in score else 1


def labelled(score: str) -> str:
    return score.replace("val_", "validation_").replace("_", " ") + unit_of(score)


def unit_of(score: str) -> str:
    return " (%)" if scale_of(score) == 100 else ""


def shown(score: str, value: float) -> str:
    return f"{100 * value:.1f}" if scale_of(score) == 100 else f"{value:.3f}"
