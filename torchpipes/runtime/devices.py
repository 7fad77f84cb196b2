"""Choosing a device."""

import os

import torch

from torchpipes.errors import ParamError


def auto_device(name: str = "auto") -> torch.device:
    """The device that a fit with this `device` parameter trains on.

    Args:
        name: A device such as "cuda:0", or "auto" for the accelerator if there is one, and else the CPU.

    Returns:
        The device. One that this machine lacks raises `ParamError`.

    Example:
        >>> tp.auto_device("cpu")
        device(type='cpu')
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto" and accelerator is not None and "LOCAL_RANK" in os.environ:  # one device for each process
        return torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    if name == "auto":
        return accelerator or torch.device("cpu")
    device = torch.device(name)
    if device.type != "cpu" and (accelerator is None or device.type != accelerator.type):
        raise ParamError(f'device={name!r} is not available here. Use "auto" or "cpu".')
    return device
