"""The fits whose first 2 epochs are in preset_v1*.zip. Change neither: users have such files."""

import numpy as np
import pandas as pd

import torchpipes as tp

VALUES = {"preset_v1": {}, "preset_v1_validated": {"epochs": 4, "validate": 0.25}}


def version_1_preset(name, folder, changed=lambda learner: learner):
    """On a table with an identifier, a skewed number and copies of rows."""
    rows = np.arange(48) % 40
    frame = pd.DataFrame({"id": np.arange(48), "skewed": 1.5**rows, "y": rows / 4 - rows % 3})
    saving = tp.t_clbk("checkpoint", path=folder, freq=2)
    learner = tp.lrn("regr.mlp", neurons=3, p=0, device="cpu", resume=True, callbacks=saving, **VALUES[name])
    return changed(learner).train(tp.as_task_regr(frame, "y"))
