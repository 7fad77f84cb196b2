"""From a frame to a frame of probabilities, beside the same network called by hand and through skorch."""

import pandas as pd
import skorch
import torch
from timing import medians, print_table
from trainers import our_learner
from workloads import WORKLOADS


def rivals(workload, frame):
    learner = our_learner(workload).configure(epochs=0).train(workload.task())
    network, names = workload.module().eval(), list(frame)
    criterion = torch.nn.BCEWithLogitsLoss if workload.n_outputs == 1 else torch.nn.CrossEntropyLoss
    wrapped = skorch.NeuralNet(network, criterion, batch_size=2048).initialize()

    def numbers():
        return torch.tensor(frame[names].to_numpy("float32"))

    def by_hand():
        with torch.inference_mode():
            logits = torch.cat([network(batch) for batch in numbers().split(2048)])
        return pd.DataFrame((logits.sigmoid() if workload.n_outputs == 1 else logits.softmax(1)).numpy(), frame.index)

    return {
        "torchpipes": lambda: learner.predict_newdata(frame).prob,
        "hand-tuned": by_hand,
        "skorch": lambda: pd.DataFrame(wrapped.predict_proba(numbers()).reshape(len(frame), -1), frame.index),
    }


def row(name, n_rows):
    workload = WORKLOADS[name]
    table = workload.task().data().drop(columns="target")
    calls = 200 if n_rows == 1 else 1
    ways = rivals(workload, table.sample(n_rows, replace=True, random_state=0))
    seconds = medians({who: lambda way=way: [way() for _ in range(calls)] for who, way in ways.items()}, repeats=5)
    gains = [f"{seconds[who] / seconds['torchpipes']:.2f}" for who in ("hand-tuned", "skorch")]
    return [name, f"{n_rows:,}", *(f"{1000 * time / calls:.2f}" for time in seconds.values()), *gains]


if __name__ == "__main__":
    header = ["Network", "Rows", "torchpipes, ms", "hand-tuned", "skorch", "x hand-tuned", "x skorch"]
    print_table(header, (row(name, n_rows) for name in ("tiny", "small", "medium", "large") for n_rows in (1, 100_000)))
