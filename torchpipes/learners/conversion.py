"""A learner from whatever stands for one."""

from typing import Any, Protocol, runtime_checkable

from torchpipes.graph.graph import GraphLike
from torchpipes.learners.estimator import SklearnLearner
from torchpipes.learners.learner import Learner
from torchpipes.learners.network import GraphLearner
from torchpipes.registry.lookups import lrn


@runtime_checkable
class Estimator(Protocol):
    """What has scikit-learn's interface."""

    def fit(self, *args: Any, **kwargs: Any) -> Any: ...
    def get_params(self) -> dict[str, Any]: ...


def as_learner(graph: GraphLike | Learner | type[Learner] | Estimator, **arguments: Any) -> Learner:
    """A learner from a copy of a graph, of a scikit-learn estimator, or of another learner.

    Args:
        graph: A graph that ends in a model op, an estimator, or a learner or its class.
        arguments: `id` and parameter values. A graph without such ops also takes `loss`, `optimizer` and `callbacks`.
            An estimator takes `preprocess`: a graph, None, or "auto" for `ppl("robustify")` where a table needs it.

    Returns:
        A new learner, which is trained only if the given learner was.

    Example:
        >>> graph = tp.po("torch_ingress_num") >> tp.nn("head") >> tp.po("torch_model_classif")
        >>> tp.as_learner(graph, epochs=1).train(tp.tsk("iris")).network.head
        Linear(in_features=4, out_features=3, bias=True)
    """
    if isinstance(graph, type) and issubclass(graph, Learner):
        return graph(**arguments)
    if isinstance(graph, Learner):
        return graph.clone(**arguments)
    if isinstance(graph, Estimator):
        return SklearnLearner(graph, **arguments)
    return GraphLearner(graph=graph, **arguments)


def to_learner(given: Any) -> Learner:
    """An untrained copy of whatever stands for a learner."""
    return (lrn(given) if isinstance(given, str) else as_learner(given)).untrained()
