"""What a person sees of a run: a progress bar in a terminal or a notebook, else plain lines."""

import time
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from flwr_baselines.host import notebook
from flwr_baselines.host.terminal import clock, readable
from flwr_baselines.reports.data_text import short_form

_PLAIN_LINE_SECONDS = 10
_REFRESHES = 4


class Display:
    def __init__(self, shown: bool, score: str) -> None:
        self._score = score
        plain: Any = {"markup": False, "highlight": False, "force_jupyter": False}
        self._console = Console(quiet=not shown, soft_wrap=True, **plain)
        self._in_notebook = shown and notebook.in_notebook()
        self._bar: Progress | None = None
        self._latest = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def announce(
        self, title: str, data: dict[str, Any], folder: Path, done: int, rounds: int
    ) -> None:
        self._rounds = rounds
        self._first: tuple[int, float] | None = None
        self._printed = time.monotonic()
        start = f"Resuming {folder} after round {done}" if done else f"Writing to {folder}"
        self._console.print(readable(title))
        if data["rows"]["read"]:  # A server whose sites bring their data may have none.
            self._console.print(short_form(data))
        self._console.print(readable(start))
        if self._in_notebook:
            self._inline = notebook.Bar(done, rounds)
        elif self._console.is_terminal and not self._console.is_dumb_terminal:
            self._bar = Progress(
                TextColumn("round {task.completed}/{task.total}"),
                BarColumn(20),
                TextColumn("{task.description}", markup=False),
                console=self._console,
                refresh_per_second=_REFRESHES,
            )
            self._task = self._bar.add_task("starting", total=rounds, completed=done)
            self._bar.start()

    def round(self, line: dict[str, Any]) -> None:
        now, number = time.monotonic(), line["round"]
        scores = self._main_scores(line)
        self._latest = scores or self._latest
        self._first = self._first or (number - 1, now - line["seconds"])
        left = (now - self._first[1]) / (number - self._first[0]) * (self._rounds - number)
        loss = f"loss {line['train_loss']:.3f}" if "train_loss" in line else ""
        stays = self._bar is not None or self._in_notebook
        shown = [loss, self._latest if stays else scores, f"{clock(left)} left"]
        status = "  ".join(filter(None, shown))
        if self._in_notebook:
            if now - self._printed >= 1 / _REFRESHES or scores:
                self._printed = now
                self._inline.update(number, status)
        elif self._bar is not None:
            self._bar.update(self._task, completed=number, description=status)
        elif scores or now - self._printed >= _PLAIN_LINE_SECONDS:
            self._printed = now
            self._console.print(f"round {number}/{self._rounds}  {status}")

    def conclude(self, summary: dict[str, Any], folder: Path, curves: Path) -> None:
        self.__exit__()
        say, early = self._console.print, ", for lack of improvement" * summary["stopped_early"]
        say(f"Finished {summary['rounds']} rounds in {clock(summary['wall_seconds'])}{early}")
        if scores := self._main_scores(summary):
            say(f"  last round    {scores}")
        if best := summary["best"]:
            say(
                f"  best round    {self._main_scores(best)}  (round {best['round']}, by validation)"
            )
        if (personal := summary.get("personalised")) and personal["clients"]:
            after, before = (self._shown(personal[when]) for when in ("after", "before"))
            say(f"  personalised  {after}, from {before}")
        if "clock" in summary:
            say(f"  clock         {clock(summary['clock'])}, simulated")
        if (success := summary.get("attack_success")) is not None:
            say(f"  attack        succeeds on {success:.1%}")
        if privacy := summary.get("privacy"):
            spent = "∞" if summary["epsilon"] is None else f"{summary['epsilon']:.3g}"
            label = ", in a simulated cohort and population" * privacy["simulated"]
            whom = f"for each {privacy['level']}{label}"
            say(f"  privacy       ε {spent} at δ {privacy['delta']:g} {whom}")
        if left_out := summary.get("left_out"):
            say(f"  left out      {left_out:,} updates; see `failed` in metrics.jsonl")
        say(f"  weights       {summary['weights_sha256']}")
        if profile := summary.get("profile"):
            say("Milliseconds per round; workers train while the server does the rest")
            for phase, seconds in profile.items():
                say(f"  {phase:<21}{1000 * seconds:10.1f}")
        say(f"The model, metrics and figures are in {readable(folder)}")
        if self._in_notebook:
            notebook.show_picture(curves)

    def _main_scores(self, scores: dict[str, Any]) -> str:
        main = self._score
        named = "" if main == "accuracy" else f" {main}"
        return "  ".join(
            f"{name.removesuffix(f'_{main}').replace('_', ' ')}{named} {self._shown(value)}"
            for name, value in scores.items()
            if name.endswith((f"val_{main}", f"test_{main}", f"unseen_{main}"))
            and value is not None
        )

    def _shown(self, value: float) -> str:
        return f"{value:.1%}" if self._score == "accuracy" else f"{value:.4g}"
