"""Running code under a seed, in a way that other threads do not notice."""

import os
import random
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchpipes.runtime.borrowing import Library, is_only_thread, needed_by
from torchpipes.runtime.internals import call_drawing_from

CPU = torch.device("cpu")
_PURPOSES = ("split", "preprocessing", "network", "batches", "augmentation")
_DRAWS = re.compile(
    "rand|rank|uniform|normal(?!ize)|bernoulli|nomial|poisson|exponential|geometric|cauchy|gamma|dirichlet|gumbel"
    "|rrelu|fractional"
)
_DROPS = re.compile("dropout|attention|lstm|gru|rnn")  # these draw only at a rate above 0


class Generators(NamedTuple):
    """Where a thread's draws come from: for each library its global generator, or one that is ours alone."""

    torch: torch.Generator
    numpy: Any
    python: Any
    borrowed: frozenset[Library] = frozenset()


_GLOBAL = Generators(torch.default_generator, np.random, random)
_current = ContextVar("generators", default=_GLOBAL)
_turn = threading.RLock()  # of those who borrow


def _free_turn() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):  # a forked worker lacks the thread whose turn it was
    os.register_at_fork(after_in_child=_free_turn)


def generators() -> Generators:
    """What to draw from here. Our own code takes numpy's draws from this, and never from `np.random`."""
    return _current.get()


def settle_seed(seed: int | str | None) -> int:
    """The given seed, or a new one that owes nothing to the global generators."""
    return seed if isinstance(seed, int) else secrets.randbits(31)


def seed_for(purpose: str, seed: int, *more: int) -> int:
    """An independent seed for one part of a fit, so that changing that part leaves the others' draws alone."""
    return int(np.random.SeedSequence([seed, _PURPOSES.index(purpose), *more]).generate_state(1)[0])


def random_state(device: torch.device = CPU) -> dict[str, Any]:
    """The states of all generators that a user's layer may draw from."""
    own = generators()
    state = {"torch": own.torch.get_state(), "numpy": own.numpy.get_state(), "python": own.python.getstate()}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    """Put back what `random_state` returned."""
    own = generators()
    own.torch.set_state(state["torch"])
    own.numpy.set_state(state["numpy"])
    own.python.setstate(state["python"])
    if device.type != "cpu" and "device" in state:
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextmanager
def seeded(seed: int, device: torch.device = CPU, borrowing: Collection[Library] | None = None) -> Iterator[None]:
    """Run a block under a seed. Its draws are the same whether a generator is borrowed or our own.

    `borrowing` is `needed_by` the users' code in the block. An inner block also borrows what the outer one does.
    """
    borrowed = generators().borrowed.union(needed_by() if borrowing is None else borrowing)
    borrowed = borrowed if device.type == "cpu" else borrowed | {"torch"}
    own = Generators(
        _GLOBAL.torch if "torch" in borrowed else torch.Generator(),
        _GLOBAL.numpy if "numpy" in borrowed else np.random.RandomState(np.random.MT19937(0)),
        _GLOBAL.python if "python" in borrowed else random.Random(0),
        borrowed,
    )
    with ExitStack() as stack:
        if "torch" not in borrowed:
            stack.enter_context(_OwnGenerator())
        stack.callback(_current.reset, _current.set(own))
        if borrowed:
            if not is_only_thread():
                stack.enter_context(_turn)
            stack.callback(set_random_state, random_state(device), device)
        own.torch.manual_seed(seed)
        own.numpy.seed(seed)
        own.python.seed(seed)
        if device.type != "cpu":
            fresh = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(fresh, device)
        yield


class _OwnGenerator(TorchFunctionMode):
    """Gives torch's random functions the current generator. A mode holds in its own thread alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        draws, drops = _how_it_draws(getattr(func, "__name__", ""))
        if not (draws or (drops and any(map(_may_be_a_rate, (*args, *kwargs.values()))))):
            return func(*args, **kwargs)
        generator = generators().torch
        if func is F.dropout and _is_usual_dropout(*args, **kwargs):  # torch's arithmetic, without the slow detour
            keep = 1 - kwargs["p"]
            return args[0] * torch.empty_like(args[0]).bernoulli_(keep, generator=generator).div_(keep)
        return call_drawing_from(generator, func, args, kwargs)


def _may_be_a_rate(value: Any) -> bool:
    is_tensor_of_one = isinstance(value, torch.Tensor) and value.numel() == 1
    return is_tensor_of_one or (isinstance(value, float | np.floating) and bool(value))


@cache
def _how_it_draws(name: str) -> tuple[bool, bool]:
    return bool(_DRAWS.search(name)), bool(_DROPS.search(name))


def _is_usual_dropout(input: torch.Tensor, p: float, training: bool, inplace: bool) -> bool:
    return training and not inplace and type(p) is float and 0 < p < 1 and input.is_cpu


def draws_from_generators[T](function: Callable[[], T], borrowing: Collection[Library] | None = None) -> tuple[T, bool]:
    """A function's result, and whether it drew. The generators stay as they were."""

    def next_draws() -> tuple[float, ...]:
        own = generators()
        return torch.rand((), device=CPU, generator=own.torch).item(), own.numpy.random(), own.python.random()

    with seeded(0, borrowing=borrowing):
        start, undisturbed = random_state(), next_draws()
        set_random_state(start)
        return function(), next_draws() != undisturbed


class OwnDraws:
    """Inside a `with` block, torch's generator goes on where the last block left it. For the fits of a stack."""

    def __init__(self) -> None:
        self._state = generators().torch.get_state()

    def __enter__(self) -> None:
        generators().torch.set_state(self._state)

    def __exit__(self, *error: object) -> None:
        self._state = generators().torch.get_state()
