"""A small script that cleans up after a private Ray instance, even if the run is killed.

Its argument is Ray's folder, and its standard input lists the ids of Ray's processes. When the
input ends, as it also does when the run dies, the script kills those processes and removes the
folder. Otherwise Ray's agents would wait for minutes for a head node that is gone.
"""

import os
import select
import shutil
import signal
import sys
from contextlib import suppress


def main(folder: str) -> None:
    # A scheduler sends these to every process of a job at once.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    handles = []
    for line in sys.stdin:
        # Unlike a process id, a pidfd cannot be reused for another process. Only Linux has them.
        with suppress(OSError, AttributeError):
            handles.append(os.pidfd_open(int(line)))
    for handle in handles:
        with suppress(OSError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
    for handle in handles:
        ended = select.poll()
        ended.register(handle)
        ended.poll(5000)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
