"""Forks fits that meet a fault, and then fits that resume them. Run with the folder for the results."""

import itertools
import json
import os
import resource
import signal
import sys
import traceback
import zipfile
from pathlib import Path

import torch

import torchpipes as tp
from tests.training.support import fit, weights_of


def train(folder, *callbacks):
    schedule, checkpoint = tp.t_clbk("lr_one_cycle", max_lr=0.1), tp.t_clbk("checkpoint", path=folder, keep=1)
    learner = fit(p=0.3, norm=True, validate=0.25, epochs=4, resume=True, callbacks=[schedule, checkpoint, *callbacks])
    weights = {name: tensor.numpy().tobytes().hex() for name, tensor in weights_of(learner).items()}
    return {"weights": weights, "history": learner.history.to_dict("list")}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def at_stage(stage, epoch, action=die):
    return lambda: [tp.torch_callback("fault", **{stage: lambda ctx: ctx.epoch == epoch and action()})]


def before_call(owner, name, number):
    def arm():
        original, calls = getattr(owner, name), itertools.count(1)
        setattr(owner, name, lambda *args, **kwargs: die() if next(calls) == number else original(*args, **kwargs))
        return []

    return arm


def fill_disk(handler=signal.SIG_IGN):
    """Writes stop in the middle of a checkpoint."""
    signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))


FAULTS = {
    "first step": at_stage("on_after_backward", 1),
    "later step": at_stage("on_batch_end", 3),
    "validation": at_stage("on_batch_valid_end", 2),
    "end": at_stage("on_end", 4),
    "first write": before_call(zipfile.ZipFile, "writestr", 2),
    "half written": at_stage("on_epoch_begin", 3, lambda: fill_disk(die)),
    "before the rename": before_call(os, "replace", 2),
    "after the rename": before_call(os, "fsync", 4),
    "full disk": at_stage("on_epoch_begin", 3, fill_disk),
    "ctrl-c": at_stage("on_batch_end", 3, lambda: signal.raise_signal(signal.SIGINT)),
}


def in_child(work):
    """The exit code of a child process, and what `work` returned or raised there."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            try:
                result = work()
            except BaseException as error:
                result = "".join(traceback.format_exception_only(error))
            os.write(writing, json.dumps(result).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        result = json.loads(pipe.read() or "null")
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), result


def outcome(folder, arm):
    code, error = in_child(lambda: train(folder, *arm()))
    left = sorted(path.name for path in folder.iterdir())
    _, resumed = in_child(lambda: train(folder))
    return {"code": code, "error": error, "left": left, "resumed": resumed, "finally": sorted(os.listdir(folder))}


if __name__ == "__main__":
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    signal.signal(signal.SIGINT, signal.default_int_handler)
    root = Path(sys.argv[1])
    expected = train(root / "uninterrupted")
    print(json.dumps({"expected": expected, **{name: outcome(root / name, arm) for name, arm in FAULTS.items()}}))
