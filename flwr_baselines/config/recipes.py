"""The shipped recipes, and finding a config by path or by a recipe's name."""

import os
from pathlib import Path

from flwr_baselines.errors import InputError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the configs folder inside the package, and a checkout has it next to the package.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def recipes() -> dict[str, Path]:
    return {
        path.relative_to(FOLDER).with_suffix("").as_posix(): path
        for path in sorted(FOLDER.rglob("*.yaml"))
    }


def find_file(name: str | os.PathLike[str], beside: Path = Path()) -> Path:
    """Find the file `name` relative to the folder `beside`, or else the recipe of that name."""
    text = os.fspath(name)
    for spelling in (text, text.replace("\\", "/")):
        path = beside / os.path.expanduser(spelling)  # noqa: PTH111
        # Unlike Path's methods, these functions accept names that are too long or hold a NUL.
        if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
            return path
    shipped = recipes()
    if recipe := shipped.get(text.lower().removeprefix("configs/").removesuffix(".yaml")):
        return recipe
    raise InputError(
        f"{text}: there is no such file or recipe; {suggest(Path(text).stem, shipped)}"
    )
