"""One network over an image column and tabular columns. Neither tells the class alone."""

import numpy as np

import torchpipes as tp
from torchpipes import nn, po

# A parcel has a handwritten number of items, their weight in kg, and a carrier that has a limit.
frame = tp.tsk("lazy_digits").data()
random = np.random.default_rng(0)
frame["item_weight"] = random.uniform(1, 5, len(frame))
frame["carrier"] = random.choice(["bike", "van"], len(frame))
total = frame.pop("digit") * frame["item_weight"]
frame["too_heavy"] = total > frame["carrier"].map({"bike": 6, "van": 18})
task = tp.as_task_classif(frame, target="too_heavy")

image = (
    po("torch_ingress_ltnsr")
    >> nn("conv2d", out_channels=16, kernel_size=3)
    >> nn("relu")
    >> nn("flatten")
    >> nn("linear", out_features=32)
)
table = po("scale") >> po("encode") >> po("torch_ingress_num") >> nn("linear", out_features=32)
learner = tp.as_learner(
    [image, table]
    >> nn("merge_cat")
    >> nn("relu")
    >> nn("linear", out_features=32)
    >> nn("relu")
    >> nn("head")
    >> po("torch_optimizer", "adam", lr=0.01)
    >> po("torch_model_classif", epochs=20, batch_size=64, seed=1),
    callbacks="lr_cosine_annealing",
)
split = tp.partition(task, ratio=0.8, seed=1)
accuracy = learner.train(task, split.train).predict(task, split.test).score("classif.acc")
print(f"held-out accuracy: {accuracy:.3f}")
