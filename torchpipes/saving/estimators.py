"""scikit-learn's estimators and transformers, in the format of skops, which builds only the types that it is given."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchpipes.archive.container import require_unpacked
from torchpipes.errors import LoadError, SaveError, listing, needs_extra
from torchpipes.registry.lookups import mlr_functions
from torchpipes.saving.forms import Fields, Form
from torchpipes.saving.functions import entries, library

_TREE, _BOOSTED_TREE = "sklearn.tree._tree.Tree", "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
# Beside those that skops trusts. They only hold numbers or compute, and the trees are checked below.
_TRUSTED = (
    *(_TREE, _BOOSTED_TREE, "numpy.dtype", "sklearn.compose._column_transformer.make_column_selector"),
    *("sklearn.calibration._CalibratedClassifier", "sklearn.calibration._SigmoidCalibration"),
    *(f"sklearn.feature_selection._univariate_selection.{name}" for name in ("f_classif", "f_regression", "chi2")),
    *(f"sklearn.neural_network._stochastic_optimizers.{name}Optimizer" for name in ("Adam", "SGD")),
    *(f"sklearn.model_selection._split.{name}" for name in ("KFold", "StratifiedKFold")),
    *("sklearn.metrics._scorer._PassthroughScorer", "sklearn.metrics._scorer._Scorer", "sklearn.utils._bunch.Bunch"),
    *("sklearn.utils.validation.check_array", "functools.partial"),
    *("scipy.interpolate._bsplines.BSpline", "scipy._lib.array_api_compat.numpy._aliases.asarray"),
)
# Where neighbours, support vector machines, kernel methods, Nystroem and Gaussian processes keep rows.
_ROWS = frozenset({"_fit_X", "support_vectors_", "X_fit_", "X_train_", "X_", "component_indices_"})


def is_estimator(value: Any) -> bool:
    """Whether a value is an object with scikit-learn's interface."""
    return not isinstance(value, type) and hasattr(value, "get_params") and hasattr(value, "fit")


def _skops() -> Any:
    with needs_extra("skops"):
        import skops.io
    return skops.io


def _name(kind: Any) -> str:
    return f"{getattr(kind, '__module__', None)}.{getattr(kind, '__name__', None)}"


def _unusual_types(data: bytes) -> tuple[list[str], list[str]]:
    """The types that skops does not trust by itself: all, and those that neither we nor the user do."""
    unusual = _skops().get_untrusted_types(data=data)
    trusted = {*_TRUSTED, *(_name(one) for _, one in (*library("sklearn").items(), *entries(mlr_functions)))}
    return unusual, [name for name in unusual if name not in trusted]


def _describe(estimator: Any) -> Fields:
    name, skops = type(estimator).__name__, _skops()
    for part, _ in _parts(estimator):
        if not _ROWS.isdisjoint(getattr(part, "__dict__", ())):
            raise SaveError(
                f"{type(part).__name__} keeps its training rows, which a file never holds. Pickle the learner."
            )
    try:
        data = skops.dumps(estimator)
    except Exception as error:
        raise SaveError(f"skops cannot store this {name} ({error}). Use another, or pickle the learner.") from error
    if unknown := _unusual_types(data)[1]:
        raise SaveError(
            f"This {name} holds {listing(unknown)}, which a file may not name unasked. Register each with "
            "tp.mlr_functions.add(key, function_or_class) before saving and before loading, or pickle the learner."
        )
    return {"skops": np.frombuffer(data, np.uint8)}


def _restore(skops: Any) -> Any:
    data = skops.tobytes()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        require_unpacked(archive, len(data))
    unusual, unknown = _unusual_types(data)
    if unknown:
        raise LoadError(f"it needs {listing(unknown)}. Register each first: tp.mlr_functions.add(key, ...)")
    estimator = _skops().loads(data, trusted=unusual)
    for part, n_features in _parts(estimator):
        if _name(type(part)) in (_TREE, _BOOSTED_TREE) and not _is_sound_tree(part, n_features):
            raise LoadError("a tree in it points outside itself")
    return estimator


def _parts(estimator: Any) -> Iterator[tuple[Any, int]]:
    """All that an estimator holds, each with the number of features of the nearest estimator around it."""
    pending, seen = [(estimator, 0)], set()
    while pending:
        part, n_features = pending.pop()
        if id(part) in seen or callable(part):
            continue
        seen.add(id(part))
        yield part, n_features
        own = part if isinstance(part, dict) else getattr(part, "__dict__", {})
        is_row = isinstance(part, list | tuple) or (isinstance(part, np.ndarray) and part.dtype == object)
        held = (part.flat if isinstance(part, np.ndarray) else part) if is_row else own.values()
        pending += [(one, own.get("n_features_in_", n_features)) for one in held]


def _is_sound_tree(tree: Any, n_features: int) -> bool:
    """scikit-learn follows a tree's indices without checking them."""
    if _name(type(tree)) == _TREE:
        inner = tree.children_left != -1
        children, features = (tree.children_left, tree.children_right), tree.feature
    else:
        inner = tree.nodes["is_leaf"] == 0
        children, features = (tree.nodes["left"], tree.nodes["right"]), tree.nodes["feature_idx"]
        if (tree.nodes["bitset_idx"][tree.nodes["is_categorical"] != 0] >= len(tree.raw_left_cat_bitsets)).any():
            return False
    leads_down = all(((one > np.arange(len(one))) & (one < len(one)))[inner].all() for one in children)
    return len(inner) > 0 and leads_down and bool(((features >= 0) & (features < n_features))[inner].all())


ESTIMATOR = Form("sklearn", (), _describe, _restore)
