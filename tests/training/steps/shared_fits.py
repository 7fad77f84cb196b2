"""The fits of test_distributed.py. As a script under torchrun, each process stores its results."""

import os
import sys
from pathlib import Path

import cloudpickle

import torchpipes as tp
from tests.training.steps.support import fit, hidden, make_task
from torchpipes import nn, t_clbk, t_loss, t_opt

THAW = t_clbk("unfreeze", starting_weights="head", unfreeze=[{"weights": "linear", "batch": 3}])
LIKE_ONE_PROCESS = {
    "uneven parts": {"batch_size": 15, "measures_train": "classif.logloss", "clip_norm": 0.1},
    "weights": {"task": make_task("binary", weights=True), "accumulate": 2, "batch_size": 7},
    "summed": {"loss": t_loss("cross_entropy", reduction="sum"), "optimizer": t_opt("sgd", lr=0.01), "batch_size": 22},
    "early stopping": {"patience": 2, "epochs": 30, "opt__lr": 0.1},
    "unfreezing": {"callbacks": [THAW, t_clbk("lr_one_cycle", max_lr=0.05)]},
}


def main(folder):
    rank = os.environ["RANK"]
    results = {name: fit(hidden(), **values) for name, values in LIKE_ONE_PROCESS.items()}
    noisy = hidden() >> nn("batch_norm1d") >> nn("dropout")
    results["drawn seed"] = fit(noisy, seed=None, validate=0.2)
    noise = tp.torch_callback("noise", on_after_backward=lambda ctx: ctx.network.head.bias.grad.normal_())
    stop = tp.torch_callback("stop", on_epoch_end=lambda ctx: setattr(ctx, "terminate", rank == "1"))
    results["meddled"] = fit(noisy, callbacks=[noise, stop])
    results["whole"] = fit(noisy, epochs=4)
    fit(noisy, epochs=2, callbacks=t_clbk("checkpoint", path=folder / f"written by {rank}"))
    results["resumed"] = fit(noisy, epochs=4, resume=folder / "written by 0")
    results["alone"] = fit(hidden(), seed=int(rank), distributed=False)
    try:
        fit(hidden(), make_task("multiclass").filter(range(30 + int(rank))))
    except tp.TrainingError as error:
        results["mismatch"] = str(error)
    (folder / f"{rank}.pickle").write_bytes(cloudpickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
