"""Each kind of classification with the logits from which its labels were drawn, and the learners for tables."""

import numpy as np
import pandas as pd
import torch

import torchpipes as tp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))
NOISY = X + RNG.gumbel(size=X.shape)  # its largest entry is drawn from softmax(X)
LOGISTIC = X + RNG.logistic(size=X.shape) > 0
SOFT = torch.tensor(X).softmax(1).numpy()
TASKS = {
    "classes": (tp.as_task_classif(FRAME.assign(y=NOISY.argmax(1)), "y"), X),
    "binary": (tp.as_task_classif(FRAME.assign(y=LOGISTIC[:, 0]), "y"), X[:, :1]),
    "first is positive": (tp.as_task_classif(FRAME.assign(y=~LOGISTIC[:, 0]), "y", positive=False), X[:, :1]),
    "labels": (tp.as_task_multilabel(FRAME.assign(y=LOGISTIC[:, 0], z=LOGISTIC[:, 1]), ["y", "z"]), X[:, :2]),
    "probabilities": (tp.as_task_classif(FRAME.assign(**dict(zip("uvw", SOFT.T, strict=True))), list("uvw")), X),
}

# The built-in learners that need no torchvision.
FOR_TABLES = [key for key in tp.mlr_learners._builtins if "pretrained" not in tp.mlr_learners[key].argument_names()]
# Each of those takes some of these.
SMALL = {"epochs": 1, "neurons": 8, "d_block": 8, "d_token": 8, "k": 2, "n_members": 2, "n_blocks": 1, "n_layers": 1}
