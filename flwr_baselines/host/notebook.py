"""Shows output in a Jupyter notebook, without widgets, so it also shows in a saved notebook."""

from html import escape
from pathlib import Path
from typing import Any

from rich.console import Console


def in_notebook() -> bool:
    return Console().is_jupyter


def show_picture(path: Path) -> None:
    if path.exists():
        _display({"image/png": path.read_bytes(), "text/plain": str(path)})


def show_html(html: str) -> None:
    _display({"text/html": html})


class Bar:
    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._handle = _display(self._content(done, "starting"), display_id=True)

    def update(self, done: int, status: str) -> None:
        self._handle.update(self._content(done, status), raw=True)

    def _content(self, done: int, status: str) -> dict[str, str]:
        text = f"round {done}/{self._total}  {status}"
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        return {"text/html": f"{bar} <code>{escape(text)}</code>", "text/plain": text}


def _display(content: dict[str, Any], **options: Any) -> Any:
    from IPython.display import display

    return display(content, raw=True, **options)
