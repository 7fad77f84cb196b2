"""Each library's whole fit of a workload, with Adam at 1e-3 on shuffled batches.

A trainer gets the workload and prepares its data. It returns the function that is timed, which
builds the network, trains it, and returns the last epoch's training loss.
"""

import copy
import logging
import os
import warnings

import torch
import torch.nn.functional as F

import torchpipes as tp
from torchpipes import po
from torchpipes.runtime.hardware import flushing_denormals


def loss_function(workload):
    return {None: F.mse_loss, 2: F.binary_cross_entropy_with_logits}.get(workload.classes, F.cross_entropy)


def tensors(workload, seed=0):
    x, codes, y = map(torch.from_numpy, workload.arrays(seed))
    return x, *[codes] * bool(workload.categories), y.float().unsqueeze(1) if workload.n_outputs == 1 else y


def our_learner(workload, **values):
    if workload.validates:
        values.update(validate=workload.task(seed=1), callbacks="lr_cosine_annealing")
    model = po("torch_model_regr" if workload.classes is None else "torch_model_classif")
    return tp.as_learner(workload.graph() >> model, epochs=workload.epochs, batch_size=workload.batch_size, **values)


def torchpipes(workload, **values):
    task, learner = workload.task(), our_learner(workload, **values)
    return lambda: learner.train(task).history["train.loss"].iloc[-1]


def hand_tuned(workload):
    """Slices of tensors that are shuffled once an epoch, fused Adam, and denormals flushed."""
    data, held_out, criterion = tensors(workload), tensors(workload, seed=1), loss_function(workload)

    @flushing_denormals()
    def fit():
        network, best = workload.module(), (torch.inf, None)
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        scheduler = (
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, workload.epochs) if workload.validates else None
        )
        for _ in range(workload.epochs):
            order, losses = torch.randperm(workload.rows), []
            for *inputs, y in zip(*(tensor[order].split(workload.batch_size) for tensor in data), strict=True):
                optimizer.zero_grad()
                loss = criterion(network(*inputs), y)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            if workload.validates:
                scheduler.step()
                with torch.no_grad():
                    score = criterion(network.eval()(*held_out[:-1]), held_out[-1]).item()
                best = (score, copy.deepcopy(network.state_dict())) if score < best[0] else best
                network.train()
        return torch.stack(losses).mean().item()

    return fit


def loader_for(workload):
    dataset = torch.utils.data.TensorDataset(*tensors(workload))
    return torch.utils.data.DataLoader(dataset, workload.batch_size, shuffle=True)


def data_loader(workload):
    loader, criterion = loader_for(workload), loss_function(workload)

    def fit():
        network = workload.module()
        optimizer = torch.optim.Adam(network.parameters())
        for _ in range(workload.epochs):
            losses = []
            for x, y in loader:
                optimizer.zero_grad()
                loss = criterion(network(x), y)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    return fit


def skorch(workload):
    from skorch import NeuralNet

    x, y = (tensor.numpy() for tensor in tensors(workload))
    settings = {
        "criterion": torch.nn.BCEWithLogitsLoss if workload.classes == 2 else torch.nn.CrossEntropyLoss,
        "optimizer": torch.optim.Adam,
        "lr": 1e-3,
        "max_epochs": workload.epochs,
        "batch_size": workload.batch_size,
        "iterator_train__shuffle": True,
        "train_split": None,
        "verbose": 0,
    }
    return lambda: NeuralNet(workload.module(), **settings).fit(x, y).history[-1, "train_loss"]


def lightning(workload):
    from lightning.pytorch import LightningModule, Trainer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    loader, criterion = loader_for(workload), loss_function(workload)

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.losses = workload.module(), []

        def training_step(self, batch):
            loss = criterion(self.network(batch[0]), batch[1])
            self.losses.append(loss.detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit():
        model = Model()
        with warnings.catch_warnings(action="ignore"):
            Trainer(max_epochs=workload.epochs, barebones=True, accelerator="cpu").fit(model, loader)
        return torch.stack(model.losses[-len(loader) :]).mean().item()

    return fit


def scikit_learn(workload):
    """It has no dropout, and so does less work."""
    from sklearn.neural_network import MLPClassifier

    x, _, y = workload.arrays()
    epochs = {"max_iter": workload.epochs, "n_iter_no_change": workload.epochs}

    def fit():
        with warnings.catch_warnings(action="ignore"):
            return MLPClassifier(workload.hidden, alpha=0, batch_size=workload.batch_size, **epochs).fit(x, y).loss_

    return fit


def keras_on_jax(workload):
    """With 32 steps a call, which is its fastest setting."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    x, _, y = workload.arrays()
    losses = keras.losses
    loss = losses.BinaryCrossentropy if workload.classes == 2 else losses.SparseCategoricalCrossentropy

    def fit():
        model = keras.Sequential([keras.Input((workload.features,))])
        for width in workload.hidden:
            model.add(keras.layers.Dense(width, activation="relu"))
            if workload.dropout:
                model.add(keras.layers.Dropout(workload.dropout))
        model.add(keras.layers.Dense(workload.n_outputs))
        model.compile(keras.optimizers.Adam(1e-3), loss(from_logits=True), steps_per_execution=32)
        return model.fit(x, y, workload.batch_size, workload.epochs, verbose=0).history["loss"][-1]

    return fit


MLP_PEERS = {
    "DataLoader": data_loader,
    "skorch": skorch,
    "Lightning": lightning,
    "scikit-learn": scikit_learn,
    "Keras on JAX": keras_on_jax,
}
