import pandas as pd
import pytest

import torchpipes as tp
from torchpipes import lrn


@pytest.fixture(scope="module")
def bag():
    return tp.bagging(lrn("classif.mlp", neurons=4, epochs=3, validate="test", seed=1), 2).train(tp.tsk("iris"))


def test_the_history_has_each_members_epochs(bag):
    assert list(bag.history) == ["member", "epoch", "train.loss", "valid.loss"]
    for number, member in enumerate(bag.members):
        own = bag.history[bag.history["member"] == number].drop(columns="member").reset_index(drop=True)
        pd.testing.assert_frame_equal(own, member.history)


def test_the_plot_has_each_members_curves_under_one_legend(bag):
    [axes] = bag.plot_history().axes
    curves = [line.get_ydata().tolist() for line in axes.lines if line.get_label() == "valid"]
    assert curves == [member.history["valid.loss"].tolist() for member in bag.members]
    assert [text.get_text() for text in axes.get_legend().texts] == ["train", "valid", "best epoch"]


def test_hasattr_tells_what_a_learner_has(bag):
    assert hasattr(bag, "history")
    assert not any([hasattr(bag, "network"), hasattr(bag.untrained(), "history"), hasattr(lrn("regr.mlp"), "network")])
    with pytest.raises(tp.TrainingError, match="not trained"):
        _ = lrn("classif.auto").history
