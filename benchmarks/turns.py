"""Programs that take turns at the machine, so that whatever slows it meets them all alike.

All processes of one program run while those of the others are stopped. Each program is timed by a
clock of its own, which runs only in its turns. So its background work counts against it alone.
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.watch import pss, quiet_environment

# Long beside the refilling of a cache, and short beside the spells in which a shared core is slow.
_TURN_SECONDS = 0.2
_TURNS_BETWEEN_LOOKS = 5


class Player:
    def __init__(self, process: psutil.Popen, log: Path) -> None:
        self.process, self._log = process, log
        self.output, self.peak_megabytes = "", 0.0
        self._turns: list[tuple[float, float]] = []
        self._stopped: list[psutil.Process] = []
        self._stop()

    def clock_at(self, moment: float) -> float:
        """The seconds that it had run by that time of the wall clock."""
        return sum(min(end, moment) - start for start, end in self._turns if start < moment)

    def take_turn(self) -> None:
        start = time.time()
        self.release()
        time.sleep(_TURN_SECONDS)
        _suspend(self._stopped)  # Before the search for new processes, which takes a while.
        self._turns.append((start, time.time()))
        self._stop()
        if self.process.poll() is not None:
            self.release()
        self.output = self._log.read_text(errors="replace")
        if self.process.returncode:
            sys.exit(f"{' '.join(self.process.args)} failed:\n{self.output}")

    def look_at_memory(self) -> None:
        if len(self._turns) % _TURNS_BETWEEN_LOOKS == 0:
            self.peak_megabytes = max(self.peak_megabytes, pss(self.process) / 1e6)

    def release(self) -> None:
        for process in self._stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def _stop(self) -> None:
        while new := [each for each in self._family() if each not in self._stopped]:
            self._stopped += new
            _suspend(new)

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []


def take_turns(
    arguments: Sequence[object], roots: Sequence[Path], ready: str, **variables: str
) -> list[Player]:
    """`python ARGUMENTS` in each of those folders, to its end.

    One that has printed `ready` sits out until all have, so that their timed parts coincide.
    """
    with ExitStack() as stack:
        players = [stack.enter_context(_started(arguments, root, variables)) for root in roots]
        while alive := [each for each in players if each.process.returncode is None]:
            for player in [each for each in alive if ready not in each.output] or alive:
                player.take_turn()
                # They share the libraries' pages, which would all count against one left alone.
                if alive == players:
                    player.look_at_memory()
        return players


@contextmanager
def _started(
    arguments: Sequence[object], root: Path, variables: dict[str, str]
) -> Iterator[Player]:
    command = [sys.executable, *map(str, arguments)]
    with quiet_environment() as environment, tempfile.NamedTemporaryFile() as log:
        environment |= variables
        with psutil.Popen(command, cwd=root, env=environment, stdout=log, stderr=log) as process:
            player = Player(process, Path(log.name))
            try:
                yield player
            finally:
                # A stopped process would neither end nor hear that it should.
                player.release()
                if process.poll() is None:
                    process.terminate()


def _suspend(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
