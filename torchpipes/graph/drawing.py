"""Drawing boxes and arrows in rows from top to bottom, with matplotlib alone."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import networkx as nx

from torchpipes.errors import GraphError, needs_extra
from torchpipes.figures import Figure, literal

with needs_extra("plot"):
    from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
    from matplotlib.path import Path

MAX_BOXES = 500

# All lengths are in points.
_CHARACTER, _LINE, _PADDING, _GAP, _ROW_GAP, _MARGIN = 5.6, 12, 6, 22, 34, 12
_SWEEPS = 8
_EDGE_COLOUR = "#5b616b"


class Box(NamedTuple):
    """A node of the picture: a title over lines of smaller text."""

    title: str
    lines: Sequence[str]
    colour: str

    @property
    def width(self) -> float:
        return max([1.25 * len(self.title), *map(len, self.lines)]) * _CHARACTER + 2 * _PADDING

    @property
    def height(self) -> float:
        return (1 + len(self.lines)) * _LINE + _PADDING


class Arrow(NamedTuple):
    """From one box to another. Without a target, it leaves the picture; without a source, it enters."""

    source: str | None
    target: str | None
    label: str


def draw(boxes: Mapping[str, Box], arrows: Sequence[Arrow]) -> Figure:
    """A figure of its natural size."""
    if len(boxes) > MAX_BOXES:
        raise GraphError(f"A picture holds {MAX_BOXES} ops at most, not {len(boxes)}. Use a block, or summary().")
    dag, routes = _routed(boxes, arrows)
    rows: list[list[Any]] = [[] for _ in range(1 + max(row for _, row in dag.nodes(data="row")))]
    for node, row in dag.nodes(data="row"):
        rows[row].append(node)
    widths = {node: boxes[node].width if node in boxes else 0.0 for node in dag}
    for arrow, route in zip(arrows, routes, strict=True):  # a label sits beside its arrow, and needs room
        holder = route[1] if route[1] not in boxes or arrow.source is not None else route[0]
        widths[holder] = max(widths[holder], 2 * len(arrow.label) * _CHARACTER * 0.8)
    x = _columns(dag, rows, widths)
    heights = [max((boxes[node].height for node in row if node in boxes), default=0) for row in rows]
    tops = [sum(heights[:number]) + number * _ROW_GAP for number in range(len(rows))]

    left, right = min(x[n] - widths[n] / 2 for n in dag), max(x[n] + widths[n] / 2 for n in dag)
    size = (right - left + 2 * _MARGIN, tops[-1] + heights[-1] + 2 * _MARGIN)
    figure = Figure((size[0] / 72, size[1] / 72), dpi=min(144, 72 * 60_000 / max(size)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left - _MARGIN, right + _MARGIN), ylim=(size[1] - _MARGIN, -_MARGIN))
    axes.set_axis_off()

    def span(node: Any) -> tuple[float, float]:
        row = dag.nodes[node]["row"]
        return tops[row], tops[row] + (boxes[node].height if node in boxes else heights[row])

    for id, box in boxes.items():
        _draw_box(axes, box, x[id], span(id)[0])
    for arrow, route in zip(arrows, routes, strict=True):
        _draw_arrow(axes, arrow.label, [(x[node], *span(node)) for node in route], _entry(route, routes, x, boxes))
    return figure


def _routed(boxes: Mapping[str, Box], arrows: Sequence[Arrow]) -> tuple[Any, list[list[Any]]]:
    """The boxes with their rows, and each arrow's nodes, with a waypoint in each row that it crosses."""
    ends = [(a.source or ("from", number), a.target or ("to", number)) for number, a in enumerate(arrows)]
    plain: Any = nx.DiGraph()
    plain.add_nodes_from(boxes)
    plain.add_edges_from(ends)
    spaced = plain.copy()
    for (source, target), count in Counter(ends).items():
        if count > 1:  # arrows between the same boxes spread out over a row of their own
            nx.add_path(spaced, [source, ("between", source, target), target])
    row_of = {node: row for row, nodes in enumerate(nx.topological_generations(spaced)) for node in nodes}
    dag: Any = nx.DiGraph()
    dag.add_nodes_from((node, {"row": row_of[node]}) for node in plain)
    routes = []
    for number, (source, target) in enumerate(ends):
        waypoints = [(number, row) for row in range(row_of[source] + 1, row_of[target])]
        dag.add_nodes_from((waypoint, {"row": waypoint[1]}) for waypoint in waypoints)
        routes.append([source, *waypoints, target])
        dag.add_edges_from(pairwise(routes[-1]))
    return dag, routes


def _columns(dag: Any, rows: list[list[Any]], widths: Mapping[Hashable, float]) -> dict[Hashable, float]:
    """Each node as near to the middle of its neighbours as its row allows, in sweeps up and down."""
    from scipy.optimize import isotonic_regression

    x: dict[Hashable, float] = dict.fromkeys(dag, 0.0)
    for sweep in range(2 * _SWEEPS + 1):
        neighbours, ordered = (dag.succ, rows[::-1]) if sweep % 2 else (dag.pred, rows)
        for row in ordered:
            wanted = {node: fmean([x[other] for other in neighbours[node]] or [x[node]]) for node in row}
            row.sort(key=lambda node: round(wanted[node], 6))
            least = [0.0]
            for before, node in pairwise(row):
                least.append(least[-1] + (widths[before] + widths[node]) / 2 + _GAP)
            shifts = isotonic_regression([wanted[node] - at for node, at in zip(row, least, strict=True)]).x
            x.update(zip(row, shifts + least, strict=True))
    return x


def _entry(route: list[Any], routes: list[list[Any]], x: Mapping[Any, float], boxes: Mapping[str, Box]) -> float:
    """How far from its target's middle an arrow ends, so that the heads of several do not overlap."""
    incoming = sorted((other for other in routes if other[-1] == route[-1]), key=lambda other: x[other[-2]])
    position = next(number for number, other in enumerate(incoming) if other is route)
    width = boxes[route[-1]].width if route[-1] in boxes else 0
    return width * ((position + 1) / (len(incoming) + 1) - 0.5)


def _draw_box(axes: Any, box: Box, x: float, top: float) -> None:
    style = {"boxstyle": "round,pad=0,rounding_size=4", "facecolor": box.colour, "edgecolor": _EDGE_COLOUR}
    axes.add_patch(FancyBboxPatch((x - box.width / 2, top), box.width, box.height, linewidth=0.7, **style))  # type: ignore[arg-type]
    for number, line in enumerate([box.title, *box.lines]):
        font = {"fontsize": 8, "color": "#3c4048"} if number else {"fontsize": 9.5, "fontweight": "bold"}
        axes.text(x, top + _PADDING / 2 + (number + 0.55) * _LINE, literal(line), ha="center", va="center", **font)


def _draw_arrow(axes: Any, label: str, stops: list[tuple[float, float, float]], entry: float) -> None:
    """`stops` has the x, top and bottom of each node on the way."""
    stops[-1] = (stops[-1][0] + entry, *stops[-1][1:])
    vertices, codes = [(stops[0][0], stops[0][2])], [Path.MOVETO]
    for (x0, _, bottom), (x1, top, next_bottom) in pairwise(stops):
        middle = (max(bottom, top - _ROW_GAP) + top) / 2
        vertices += [(x0, middle), (x1, middle - 4), (x1, top), (x1, next_bottom)]
        codes += [Path.CURVE4] * 3 + [Path.LINETO]
    path = Path(vertices[:-1], codes[:-1])
    axes.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=8, color=_EDGE_COLOUR, linewidth=0.8))
    (x0, _, _), (x1, top, _) = stops[:2]
    # The label goes on the side that the arrow bends to, where it meets no other arrow of its source.
    is_left = x1 < x0 - 8 if len(stops) > 2 or abs(entry) < 1 else entry < 0
    at = x1 if len(stops) > 2 or abs(entry) < 1 else (min if is_left else max)(x0, x1)
    y = top - (9 if at == x1 else _ROW_GAP - 9)
    style = {"fontsize": 7.5, "color": "#1f4e80", "va": "center", "ha": "right" if is_left else "left"}
    axes.text(at + (-6 if is_left else 6), y, literal(label), **style)
