"""Streams. Their work is done at once, but only who has waited for it may use the result."""

import warnings

from stand_in_gpu.state import GPU, device, refuse, thread, unobserved


class Stream:
    device = GPU

    def __init__(self, device=None):
        self.issued = 0
        self.has_waited_for = {}
        """For other streams: how many of their operations come before this one's next."""
        self.finished = 0
        """How many of its operations the host knows to be done."""
        self.arriving = []
        """Copies to the host that are under way: their number, the memory and its bytes."""

    def wait_stream(self, other):
        for stream, count in {**other.has_waited_for, other: other.issued}.items():
            self.has_waited_for[stream] = max(self.has_waited_for.get(stream, 0), count)

    def synchronize(self):
        if thread.capture is not None:
            refuse("CUDA error: operation not permitted when stream is capturing")
        announce_wait()
        for stream, count in {**self.has_waited_for, self: self.issued}.items():
            stream._finish(count)

    def _finish(self, count):
        self.finished = max(self.finished, count)
        while self.arriving and self.arriving[0][0] <= self.finished:
            _, memory, content = self.arriving.pop(0)
            with unobserved():
                memory.copy_(content)
            memory.is_arriving = False

    def require_ready(self, memory, what):
        if getattr(memory, "is_arriving", False):
            refuse(f"{what} reads a non-blocking copy to the host that nobody has waited for")
        writer, number = getattr(memory, "last_write", (self, 0))
        if writer is not self and number > max(writer.finished, self.has_waited_for.get(writer, 0)):
            refuse(f"{what} uses what another stream writes, and has not waited for it")

    def issue(self, written):
        self.issued += 1
        for memory in written:
            memory.last_write = self, self.issued

    def deliver_later(self, memory):
        """Until the host has waited, the copy holds NaN or -1. NumPy would see that too."""
        with unobserved():
            self.arriving.append((self.issued, memory, memory.clone()))
            memory.fill_(255)
        memory.is_arriving = True


def current_stream(device_index=None):
    return thread.stream or device.default_stream


def announce_wait():
    """As `torch.cuda.set_sync_debug_mode` asks."""
    message = "called a synchronizing CUDA operation"
    if device.sync_debug_mode == 2:
        refuse(message)
    if device.sync_debug_mode == 1:
        warnings.warn(message, stacklevel=2)
