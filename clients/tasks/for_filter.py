"""A task as the server's filters see it, with whole outputs instead of condensed ones."""

from torch import Tensor

from clients.tasks.base import Task
from clients.tasks.targets import TargetKind


class ForFilter(Task):
    def __init__(self, task: Task) -> None:
        self._task = task

    @property
    def target_kind(self) -> TargetKind:
        return self._task.target_kind

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._task.losses(outputs, labels)

    def condense_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.target_kind.outputs_for_filter(outputs, labels)
