"""One look for all figures: plain, and readable by the colour-blind."""

import io
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from flwr_baselines.reports.naming import MATH, printable_label
from flwr_baselines.storage.files import write_whole

_log = logging.getLogger(__name__)

# Okabe and Ito's palette, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.usetex": False,
}
MOST_PANELS = 12
_MOST_NAMES = 25
# For what Matplotlib's own font lacks, such as Chinese: those of Linux, macOS and Windows.
_FALLBACKS = re.compile("Noto Sans CJK|Droid Sans Fallback|WenQuanYi|Arial Unicode|Microsoft YaHei")

_with_math = ContextVar("with_math", default=False)


@contextmanager
def drawing_math(is_on: bool) -> Iterator[None]:
    """Meanwhile, every user's name must pass through `shortened`, and only once."""
    token = _with_math.set(is_on)
    try:
        yield
    finally:
        _with_math.reset(token)


@contextmanager
def figure(size: tuple[float, float], *paths: Path, title: str = "") -> Iterator[Figure]:
    """A figure that is saved on leaving, once for each path, in the format of its ending."""
    installed = sorted({font.name for font in fontManager.ttflist if _FALLBACKS.match(font.name)})
    fonts: Any = {"font.family": [*mpl.rcParams["font.family"], *installed[:2]]}
    # A user's names are text, even with dollar signs in them, unless the user says otherwise.
    fonts["text.parse_math"] = _with_math.get()
    with mpl.rc_context(_STYLE | fonts), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        drawn = Figure(figsize=size, dpi=150, layout="constrained")
        if title:
            drawn.suptitle(shortened(title, 90), fontsize="medium")
        yield drawn
        for path in paths:
            buffer = io.BytesIO()
            drawn.savefig(buffer, format=path.suffix[1:])
            drawn.set_layout_engine("none")  # The next format need not be laid out again.
            write_whole(path, buffer.getvalue())
    lacking = {int(n) for w in caught for n in re.findall(r"^Glyph (\d+)", str(w.message))}
    if lacking:
        _warn_of_boxes("".join(map(chr, sorted(lacking)[:20])))


@cache
def _warn_of_boxes(chars: str) -> None:
    _log.warning("No installed font has %s, so the figures show boxes. Noto Sans CJK may.", chars)


def panel_grid(count: int) -> tuple[int, int]:
    """Rows and columns."""
    rows = 1 if count <= 3 else 2 if count <= 8 else 3
    return rows, math.ceil(count / rows)


def panels(drawn: Figure, count: int, sharey: bool = False) -> list[Axes]:
    """Those of a shorter row are wider, so that there is no hole."""
    rows, found = np.array_split(range(count), panel_grid(count)[0]), list[Axes]()
    grid = drawn.add_gridspec(len(rows), columns := math.lcm(*map(len, rows)))
    for place, row in enumerate(rows):
        for left in range(0, columns, width := columns // len(row)):
            shared = found[0] if found and sharey else None
            found.append(drawn.add_subplot(grid[place, left : left + width], sharey=shared))
    return found


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def class_map(
    axes: Axes, values: NDArray[Any], classes: Sequence[str], sites: Sequence[str], **options: Any
) -> Any:
    """A clients × classes table as an image, with clients across and classes down."""
    smooth = len(values) > 1000  # more clients than pixels
    image = axes.imshow(
        values.T, aspect="auto", interpolation="antialiased" if smooth else "nearest", **options
    )
    axes.set(xlabel="clients, grouped by their commonest class", ylabel="class")
    whole_ticks(axes.xaxis)
    if 0 < len(sites) <= _MOST_NAMES:
        turned: Any = {"rotation": 45, "ha": "right"} if len(sites) > 5 else {}
        axes.set_xticks(range(len(sites)), [shortened(name, 16) for name in sites], **turned)
    if len(classes) <= _MOST_NAMES:
        axes.set_yticks(range(len(classes)), [shortened(name, 20) for name in classes])
    return image


def grouped(counts: NDArray[Any]) -> NDArray[Any]:
    """An order of the clients by their commonest class, which turns speckle into structure."""
    return np.lexsort((-counts.max(axis=1) / counts.sum(axis=1).clip(1), counts.argmax(axis=1)))


def shortened(name: str, length: int, width: int | None = None) -> str:
    """In lines of that `width`, if given. A name with mathematics stays whole."""
    name = printable_label(name if _with_math.get() else name.replace(MATH, " "))
    if MATH not in name:
        name = name if len(name) <= length else f"{name[: length - 1]}…"
        name = textwrap.fill(name, width) if width else name
    return name.replace("$", r"\$").replace(MATH, "$") if _with_math.get() else name
