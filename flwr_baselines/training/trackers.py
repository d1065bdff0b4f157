"""TensorBoard and Weights & Biases. They copy metrics.jsonl, and can never stop a run."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flwr_baselines.config.schema import TrackingConfig
from flwr_baselines.host.extras import install_command
from flwr_baselines.storage.files import write_whole
from flwr_baselines.storage.folder import RunFolder

_log = logging.getLogger(__name__)

# Left to itself, W&B tries for hours to upload the rest to a server that is down.
FINISH_SECONDS = 60


class _TensorBoard:
    """Its curve is written anew from metrics.jsonl, since a kill leaves it with a gap or a spur."""

    def __init__(self, config: TrackingConfig, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for stale in (folder.path / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = SummaryWriter(str(folder.path / "tensorboard"), flush_secs=10)
        for line in folder.metrics():
            self.log(line)

    def log(self, line: dict[str, Any]) -> None:
        for name, value in _numbers(line).items():
            self._writer.add_scalar(name, value, line["round"])

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, config: TrackingConfig, folder: RunFolder) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id_file = folder.path / "wandb-id"
        if not id_file.exists():
            write_whole(id_file, uuid.uuid4().hex[:12])
        self._run = wandb.init(
            id=id_file.read_text(),
            resume="allow",
            project=config.project,
            entity=config.entity,
            name=config.run_name or folder.path.resolve().name,
            mode="offline" if config.offline else None,
            dir=folder.path,
            config=folder.config().model_dump(),
            settings=wandb.Settings(
                silent=True,
                console="off",
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        # An online run knows how far it got, which a kill may have left short of the checkpoint.
        for line in folder.metrics()[max(self._run.step - 1, 0) :] if self._run.resumed else []:
            self.log(line)

    def log(self, line: dict[str, Any]) -> None:
        self._run.log(_numbers(line), step=line["round"], commit=True)

    def close(self) -> None:
        self._run.finish()


class Trackers:
    def __init__(self, config: TrackingConfig, folder: RunFolder) -> None:
        self._active: dict[str, Any] = {}
        for name, kind in {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}.items():
            if getattr(config, name):
                with self._expendable(name):
                    self._active[name] = kind(config, folder)

    def log(self, line: dict[str, Any]) -> None:
        for name, tracker in list(self._active.items()):
            with self._expendable(name):
                tracker.log(line)

    def close(self) -> None:
        for name, tracker in list(self._active.items()):
            with self._expendable(name):
                tracker.close()

    @contextmanager
    def _expendable(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._active.pop(name, None)
            hint = ""
            if isinstance(error, ImportError):
                hint = f" ({install_command(name)})"
            _log.warning("The run goes on without %s: %s%s.", name, error, hint)


def _numbers(line: dict[str, Any]) -> dict[str, float]:
    counted = {name: len(v) if isinstance(v, list) else v for name, v in line.items()}
    return {name: value for name, value in counted.items() if name != "round" and value is not None}
