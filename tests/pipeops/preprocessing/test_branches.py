import pandas as pd
import pytest

import torchpipes as tp
from torchpipes import po

FRAME = pd.DataFrame({"a": [1.0, 2, 4], "b": [3.0, 1, 2], "kind": list("xyx"), "y": [1.0, 2, 3]})


def widths(numbers, frame=FRAME):
    graph = tp.gunion([numbers >> po("torch_ingress_num"), po("torch_ingress_categ")])
    return [descriptor.pointer_shape[1] for descriptor in graph.train(tp.as_task_regr(frame, "y"))]


def test_a_feature_that_another_branch_transformed_counts_as_taken():
    assert widths(po("pca", rank=1)) == [1, 1]
    dated = FRAME.assign(day=pd.date_range("2024-01-01", periods=3))
    assert widths(po("datefeatures", parts=["year"]), dated) == [3, 1]


def test_an_indicator_does_not_stand_for_its_feature():
    with pytest.raises(tp.DataError, match=r"'a \(numeric\)', 'b \(numeric\)'"):
        widths(po("missind", which="all", type="numeric"))
