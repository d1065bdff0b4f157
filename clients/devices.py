"""What a device can do. A benchmark patches this to measure a GPU's host work on a CPU."""

import torch


def has_graphs(device: torch.device) -> bool:
    """Whether work is queued on the device, so that reading a value back makes the host wait."""
    return device.type == "cuda"
