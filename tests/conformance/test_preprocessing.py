import numpy as np
import pytest
import torch
from sklearn.preprocessing import PowerTransformer

import torchpipes as tp
from tests.data.lazy.support import task_of
from torchpipes import nn, po, ppl

ARGUMENTS = {
    "imputeconstant": {"constant": 0.5},
    "sklearn": {"transformer": PowerTransformer(), "affect_columns": ["size", "count"]},
    "targetmutate": {"trafo": np.log1p, "inverter": np.expm1},
}
ON_TABLES = [key for key in tp.mlr_pipeops if ".preprocessing." in tp.mlr_pipeops[key].__module__]


@pytest.mark.parametrize("key", ON_TABLES)
def test_every_builtin_op_passes(key):
    op = po(key, **ARGUMENTS.get(key, {}))
    tp.check_pipeop(op)
    assert not op.is_trained


def test_a_graph_passes_on_a_given_task():
    tp.check_pipeop(ppl("robustify"), tp.tsk("penguins"))


def test_a_step_on_lazy_tensors_passes():
    tp.check_pipeop(po("trafo_normalize", mean=0.5, std=2), task=task_of(torch.rand(6, 3, 4, 4)))


class OnNumbers(tp.PipeOpPreprocess):
    kinds = ("numeric",)

    def _transform(self, task, learned):
        return {"size": tp.Column("numeric", self.values(task, task.columns["size"].read(), learned))}


class LearnsInPrediction(OnNumbers):
    def values(self, task, x, learned):
        return x - np.nanmean(x)


class ReadsTheTarget(OnNumbers):
    def values(self, task, x, learned):
        return x + task.has_truth


class Unseeded(OnNumbers):
    def _fit(self, task):
        return np.random.default_rng().random()

    def values(self, task, x, learned):
        return x + learned


class UsesCodes(tp.PipeOpColumnwise):
    kinds = ("factor",)

    def _transform_column(self, name, column, learned):
        return {name: column.map(np.float64)}


class DropsRows(OnNumbers):
    def values(self, task, x, learned):
        return x

    def _predict(self, inputs):
        return [inputs[0].take(np.arange(1, inputs[0].nrow))]


class ForgetsAFeature(DropsRows):
    def _predict(self, inputs):
        return [inputs[0].select(["size"])]


class KnowsEveryLevel(UsesCodes):
    def _fit_column(self, name, column):
        return dict(zip(column.levels, column.counts(), strict=True))

    def _transform_column(self, name, column, learned):
        return {name: column.map(np.array([*(learned[level] for level in column.levels), 0.0]).take)}


def columnwise(**members):
    usual = {"kinds": ("numeric",), "_transform_column": lambda self, name, column, learned: {name: column}}
    return type("Faulty", (tp.PipeOpColumnwise,), usual | members)()


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (LearnsInPrediction(), "'size' differs for a row that comes among other rows"),
        (ReadsTheTarget(), "without the target"),
        (Unseeded(), "training again"),
        (UsesCodes(), "'colour' differs .* match them by value"),
        (columnwise(kinds=("categorical",)), "no feature of the task is of its kinds"),
        (columnwise(_fit_column=lambda self, name, column: setattr(self, "mean", 1)), "sets 'mean'"),
        (columnwise(_transform_column=lambda self, *_: 1 / 0), "fails in training. ZeroDivisionError"),
        (columnwise(_transform_column=lambda self, name, x, _: {name: x.map(lambda v: v * np.nan)}), "only missing"),
        (KnowsEveryLevel(), "fails for a row that comes beside a row with a new level. KeyError"),
        (DropsRows(), "keep every row"),
        (ForgetsAFeature(), "other features"),
        (nn("relu"), "Pass shapes_in"),
        (po("torch_ingress_num"), "gives a task"),
    ],
)
def test_a_fault_is_named(op, message):
    with pytest.raises(tp.GraphError, match=message):
        tp.check_pipeop(op, tp.tsk("iris") if op.id == "torch_ingress_num" else None)
