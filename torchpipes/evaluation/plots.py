"""Pictures of resampled scores and of a search."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from torchpipes.errors import needs_extra
from torchpipes.figures import BLUE, ORANGE, Figure, literal
from torchpipes.params.schema import short_repr
from torchpipes.params.tuning import TuneToken

with needs_extra("plot"):
    from matplotlib.ticker import MaxNLocator

_PANELS_A_ROW = 3


def plot_scores(panels: Mapping[tuple[str, str], Mapping[str, Any]]) -> Figure:
    """For each task and measure, a line of points for each learner."""
    figure, all_axes = _panels(len(panels), 5.6, 1.4 + 0.45 * max(map(len, panels.values())))
    for axes, ((task, measure), by_learner) in zip(all_axes, panels.items(), strict=True):
        labels = []
        for line, (learner, scores) in enumerate(by_learner.items()):
            axes.plot(scores, [line] * len(scores), "o", color=BLUE, alpha=0.45)
            axes.plot(scores.mean(skipna=False), line, "|", color=ORANGE, markersize=20, markeredgewidth=3)
            name = learner if len(learner) <= 30 else f"{learner[:14]}...{learner[-13:]}"
            labels.append(literal(name) + (f" ({scores.isna().sum()} failed)" if scores.isna().any() else ""))
        axes.set_yticks(range(len(labels)), labels)
        axes.set(title=literal(task), xlabel=literal(measure), ylim=(len(labels) - 0.5, -0.5))
    return figure


def plot_search(archive: pd.DataFrame, tokens: Mapping[str, TuneToken], measure: str, minimize: bool) -> Figure:
    """The scores in the order of the search, and against each parameter."""
    scored = archive[archive["status"] == "complete"]
    scores = scored[measure]
    figure, (first, *others) = _panels(1 + len(tokens), 4.4, 3.4)
    first.plot(scores, "o", color=BLUE, alpha=0.6)
    first.step(scores.index, scores.cummin() if minimize else scores.cummax(), where="post", color=ORANGE)
    first.set(xlabel="candidate", ylabel=literal(measure))
    first.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes, (name, token) in zip(others, tokens.items(), strict=True):
        values = scored[name].dropna()
        shown = [literal(short_repr(value)) for value in values] if token.levels else values
        axes.plot(shown, scores[values.index], "o", color=BLUE, alpha=0.6)
        axes.set(xlabel=literal(name), ylabel=literal(measure))
        if token.logscale and len(values):
            axes.set_xscale("log")
    return figure


def _panels(count: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    n_columns, n_rows = min(count, _PANELS_A_ROW), -(-count // _PANELS_A_ROW)
    figure = Figure((width * n_columns, height * n_rows), layout="constrained")
    return figure, [figure.add_subplot(n_rows, n_columns, number + 1) for number in range(count)]
