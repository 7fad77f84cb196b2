"""A residual network on iris: from `>>` to a held-out score."""

import torchpipes as tp
from torchpipes import msr, nn, po, t_loss, t_opt, tsk

task = tsk("iris")
residual = [po("nop"), nn("linear", out_features=32) >> nn("relu")] >> nn("merge_sum")
body = (
    po("torch_ingress_num")
    >> nn("linear", id="stem", out_features=32)
    >> nn("block", residual, n_blocks=2)
    >> nn("head")
)

[md] = body.train(task)  # a description of the network, with no weights
print("output shape:", md.pointer_shape)
net = tp.model_descriptor_to_module(md)  # a plain torch.nn.Module
print("first weight:", tuple(net.stem.weight.shape))

learner = tp.as_learner(
    po("scale")
    >> body
    >> po("torch_loss", t_loss("cross_entropy"))
    >> po("torch_optimizer", t_opt("adam", lr=0.01))
    >> po("torch_model_classif", epochs=50, batch_size=16, seed=1)
)
learner.param_set.set_values({"block.n_blocks": 3, "torch_optimizer.lr": 0.003})
split = tp.partition(task, ratio=0.67, seed=1)
learner.train(task, split.train)
prediction = learner.predict(task, split.test)
print(prediction)
print(f"held-out accuracy: {prediction.score(msr('classif.acc')):.3f}")
