import torchpipes as tp
from torchpipes import nn, po

IRIS = tp.tsk("iris")
CV = tp.rsmp("cv", folds=3)


def small(*middle, **values):
    layers = middle or [nn("linear", out_features=8), nn("relu")]
    graph = tp.chain_graphs([po("scale"), po("torch_ingress_num"), *layers, nn("head"), po("torch_model_classif")])
    return tp.as_learner(graph, **{"id": "small", "epochs": 2, "opt.lr": 0.05, **values})


class FailsWithoutRow(tp.PipeOp):
    default_id = "fails"

    class Params(tp.Params):
        row: int

    def _train(self, inputs):
        if self.param_vals.row not in inputs[0].row_ids:
            raise OSError("the row is missing")
        return inputs

    def _predict(self, inputs):
        return inputs


def fragile(row, **values):
    return tp.as_learner(FailsWithoutRow(row=row) >> small(**values).graph, id="fragile")
