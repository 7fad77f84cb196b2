"""The processes that share one fit under `torchrun`."""

import atexit
import os
from typing import Any

import torch.distributed as dist


def share_a_fit(wanted: bool) -> bool:
    """Whether several processes train together. The first call under `torchrun` connects them."""
    if not (wanted and dist.is_available()):
        return False
    if not dist.is_initialized() and dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group()
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.is_initialized() and dist.get_world_size() > 1


def gathered[T](value: T) -> list[T]:
    """Each process's value, by rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def of_first_process[T](value: T) -> T:
    """The value that the process of rank 0 has."""
    values = [value]
    dist.broadcast_object_list(values, 0)
    return values[0]
