import numpy as np
import pytest

import torchpipes as tp
from tests.graph.support import linear, residual
from torchpipes import msr, nn, po, t_loss, t_opt, tsk


def held_out_prediction(key, seed, epochs, loss="cross_entropy", model="torch_model_classif"):
    task = tsk(key)
    body = po("torch_ingress_num") >> linear(32, id="stem") >> nn("block", residual(32), n_blocks=2) >> nn("head")
    learner = tp.as_learner(
        po("scale")
        >> body
        >> po("torch_loss", t_loss(loss))
        >> po("torch_optimizer", t_opt("adam", lr=0.01))
        >> po(model, epochs=epochs, batch_size=16, seed=seed)
    )
    learner.param_set.set_values({"block.n_blocks": 3, "torch_optimizer.lr": 0.003})
    split = tp.partition(task, ratio=0.67, seed=seed)
    return learner.train(task, split.train).predict(task, split.test)


def test_iris():
    scores = [held_out_prediction("iris", seed, epochs=50).score(msr("classif.acc")) for seed in range(1, 6)]
    assert np.mean(scores) >= 0.93


@pytest.mark.parametrize(
    ("key", "options", "measure", "least"),
    [
        ("breast_cancer", {}, "classif.acc", 0.93),
        ("diabetes", {"loss": "mse", "model": "torch_model_regr"}, "regr.rsq", 0.3),
    ],
)
def test_binary_and_regression_tasks(key, options, measure, least):
    assert held_out_prediction(key, seed=1, epochs=5, **options).score(measure) >= least


def test_the_seed_decides_the_result():
    first, again, other = (held_out_prediction("iris", seed, epochs=2).prob for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)
