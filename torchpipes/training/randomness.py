"""Seeding the global generators for a while, and putting them back."""

import random
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

CPU = torch.device("cpu")
_PURPOSES = ("split", "preprocessing", "network", "batches", "augmentation")


def settle_seed(seed: int | str | None) -> int:
    """The given seed, or a new one that owes nothing to the global generators."""
    return seed if isinstance(seed, int) else secrets.randbits(31)


def seed_for(purpose: str, seed: int, *more: int) -> int:
    """An independent seed for one part of a fit, so that changing that part leaves the others' draws alone."""
    return int(np.random.SeedSequence([seed, _PURPOSES.index(purpose), *more]).generate_state(1)[0])


def random_state(device: torch.device = CPU) -> dict[str, Any]:
    """The states of all global generators that a user's layer may draw from."""
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    """Put back what `random_state` returned."""
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type != "cpu" and "device" in state:
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Run a block under a seed, and leave the global generators as they were."""
    before = random_state(device)
    try:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        if device.type != "cpu":
            fresh = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(fresh, device)
        yield
    finally:
        set_random_state(before, device)


def draws_from_generators(function: Callable[[], T]) -> tuple[T, bool]:
    """A function's result, and whether it drew from a global generator, all of which stay as they were."""

    def next_draws() -> tuple[float, ...]:
        return torch.rand((), device=CPU).item(), np.random.random(), random.random()

    with seeded(0):
        undisturbed = next_draws()
    with seeded(0):
        return function(), next_draws() != undisturbed


class OwnDraws:
    """Inside a `with` block, torch's generator goes on where the last block left it. For members of a stack."""

    def __init__(self) -> None:
        self._state = torch.get_rng_state()

    def __enter__(self) -> None:
        torch.set_rng_state(self._state)

    def __exit__(self, *error: object) -> None:
        self._state = torch.get_rng_state()
