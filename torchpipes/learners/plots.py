"""A picture of a fit's history."""

import pandas as pd

from torchpipes.errors import needs_extra
from torchpipes.figures import BLUE, GREY, ORANGE, Figure, literal

with needs_extra("plot"):
    from matplotlib.ticker import MaxNLocator


def plot_history(history: pd.DataFrame, best_epoch: int | None) -> Figure:
    """A panel for the loss and for each measure, with the training and the validation curve."""
    scores = list(dict.fromkeys(name.partition(".")[2] for name in history.columns.drop("epoch")))
    figure = Figure((4.8 * len(scores), 3.6), layout="constrained")
    for position, score in enumerate(scores, start=1):
        axes = figure.add_subplot(1, len(scores), position, xlabel="epoch", ylabel=literal(score))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for part, colour in (("train", BLUE), ("valid", ORANGE)):
            if f"{part}.{score}" in history:
                curve = history.set_index("epoch")[f"{part}.{score}"].dropna()
                axes.plot(curve, label=part, color=colour, marker="." if len(curve) < 30 else None)
        if best_epoch is not None:
            axes.axvline(best_epoch, color=GREY, linestyle=":", label="best epoch")
        axes.legend()
    return figure
