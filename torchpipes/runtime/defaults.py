"""Running under torch's own defaults, whatever the caller has set."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch

from torchpipes.runtime.hardware import own_threads

_is_inside = ContextVar("is_inside", default=False)


class _Float32:
    """The default dtype is one for all threads, so the last to leave puts the user's back."""

    def __init__(self) -> None:
        self._lock, self._n_inside, self._users = threading.Lock(), 0, torch.float32

    def __enter__(self) -> None:
        with self._lock:
            self._n_inside += 1
            if (dtype := torch.get_default_dtype()) != torch.float32:
                self._users = dtype
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside and self._users != torch.float32:
                torch.set_default_dtype(self._users)
                self._users = torch.float32


_FLOAT32 = _Float32()


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Float32 on the CPU, with gradients and without autocast. It decorates the functions that users call."""
    with ExitStack() as stack:
        if not _is_inside.get():  # further in, the device may be "meta" by our own choice
            stack.callback(_is_inside.reset, _is_inside.set(True))
            stack.enter_context(_FLOAT32)
            own_threads()  # settled now, and not by the first kernel that runs
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
