"""A picture of the history of one or several fits."""

from collections.abc import Sequence

from torchpipes.errors import needs_extra
from torchpipes.figures import BLUE, GREY, ORANGE, Figure, literal
from torchpipes.training.fitted import FittedNetwork

with needs_extra("plot"):
    from matplotlib.ticker import MaxNLocator


def plot_history(fits: Sequence[FittedNetwork]) -> Figure:
    """A panel for the loss and for each measure, with each fit's training and validation curve."""
    histories = [fit.history.set_index("epoch") for fit in fits]
    scores = list(dict.fromkeys(name.partition(".")[2] for history in histories for name in history.columns))
    alpha = 1 if len(fits) == 1 else 0.5
    figure = Figure((4.8 * len(scores), 3.6), layout="constrained")
    for position, score in enumerate(scores, start=1):
        axes = figure.add_subplot(1, len(scores), position, xlabel="epoch", ylabel=literal(score))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for fit, history in zip(fits, histories, strict=True):
            for part, colour in (("train", BLUE), ("valid", ORANGE)):
                if f"{part}.{score}" in history:
                    curve = history[f"{part}.{score}"].dropna()
                    axes.plot(curve, label=part, color=colour, alpha=alpha, marker="." if len(curve) < 30 else None)
            if fit.best_epoch is not None and f"valid.{score}" in history:
                best = history[f"valid.{score}"][fit.best_epoch]
                axes.plot(fit.best_epoch, best, "o", color=GREY, fillstyle="none", markersize=9, label="best epoch")
        axes.legend(handles=list({line.get_label(): line for line in axes.lines}.values()))
    return figure
