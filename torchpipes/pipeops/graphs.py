"""Prebuilt graphs, for `ppl`."""

from collections.abc import Mapping, Sequence

from torchpipes.data.selectors import selector_grep, selector_type
from torchpipes.graph.graph import Graph, GraphLike, as_graph, gunion
from torchpipes.graph.pipeop import PipeOp
from torchpipes.pipeops.preprocessing.dates import WAVE_NAMES
from torchpipes.registry.lookups import mlr_graphs, po


@mlr_graphs.builtin
def branch(
    graphs: Sequence[GraphLike] | Mapping[str, GraphLike], prefix_branchops: str = "", prefix_paths: bool = False
) -> Graph:
    """Alternative paths, of which the parameter `branch.selection` chooses one. None is a `nop`."""
    options = tuple(graphs) if isinstance(graphs, Mapping) else len(graphs)
    paths = list(graphs.values() if isinstance(graphs, Mapping) else graphs)
    if prefix_paths:
        names = options if isinstance(options, tuple) else [f"path{number}" for number in range(options)]
        paths = [gunion({name: path}) for name, path in zip(names, paths, strict=True)]
    # A path with several free inputs, such as a residual unit, needs one op at its start.
    paths = [po("nop") >> path if path and len(as_graph(path).input) > 1 else path for path in paths]
    ids = [{"id": prefix_branchops + key} if prefix_branchops else {} for key in ("branch", "unbranch")]
    return po("branch", options, **ids[0]) >> gunion(paths) >> po("unbranch", options, **ids[1])


@mlr_graphs.builtin
def robustify(respace: bool = True) -> Graph:
    """From a raw frame to complete, scaled numbers: dates, missing values, rare levels and categories.

    Before a linear model, pass `respace=False`, which keeps skewed numbers linear.
    """
    numbers = selector_type(["numeric", "integer"])
    indicators = po("select", selector=numbers) >> po("missind", type="numeric")
    spacing, scale = (po(key, affect_columns=~selector_grep(WAVE_NAMES)) for key in ("respace", "scale"))
    filled = po("imputemedian") >> scale >> po("collapsefactors") >> po("encode")
    filled = spacing >> filled if respace else filled
    return po("datefeatures") >> [filled, indicators] >> po("featureunion")


@mlr_graphs.builtin
def targettrafo(graph: GraphLike, trafo_pipeop: PipeOp | None = None) -> Graph:
    """`graph`, trained on a transformed target. By default, the transforming op is `targetmutate`."""
    return (trafo_pipeop or po("targetmutate")) >> graph
