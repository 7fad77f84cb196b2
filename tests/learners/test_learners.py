"""What every learner promises."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp
from tests.graph.support import same_shape
from tests.support import run_code
from tests.training.support import (
    Net,
    as_task,
    assert_identical,
    each_kind,
    fit,
    flat,
    frame_of,
    learner_of,
    raising,
    task_of,
    watch,
)
from torchpipes import lrn, nn, po, ppl, t_clbk, t_loss, t_opt


def around(*layers, task_type="classif", **arguments):
    ops = [po("torch_ingress_num"), *layers, po(f"torch_model_{task_type}", epochs=1, seed=1)]
    return tp.as_learner(tp.chain_graphs(ops), **arguments)


def mixed_frame(n=24):
    kinds = np.array(["u", "v", "w"])[np.arange(n) % 3]
    return frame_of(n=n).assign(kind=pd.Categorical(kinds), flag=False, id=[f"row {i}" for i in range(n)])


@each_kind
def test_defaults(kind):
    made = {"graph": around(nn("head")), "mlp": lrn("classif.mlp"), "module": lrn("classif.module", Net)}[kind]
    job = made.prepare(tp.tsk("iris")).job
    assert (job.loss.id, job.optimizer.id, job.settings.batch_size) == ("cross_entropy", "adam", None)
    assert job.settings.epochs == {"graph": 1, "mlp": 200, "module": 100}[kind]


@pytest.mark.parametrize(("n", "size"), [(40, 32), (2047, 32), (2048, 64), (4096, 128), (20_000, 256)])
def test_the_batch_size_for_follows_the_rows(n, size):
    sizes, callback = watch("on_begin", lambda ctx: ctx.batches.batch_size)
    learner_of(batch_size=None, epochs=0, callbacks=callback).train(task_of(n=n))
    assert sizes == [size]


@each_kind
def test_training_names(kind):
    learner = learner_of(kind, callbacks=t_clbk("lr_step", step_size=1))
    learner.param_set.set_values({"epochs": 2, "opt.lr": 0.5, "loss.label_smoothing": 0.1, "cb.lr_step.gamma": 0.3})
    learner.validate = 0.25
    job = learner.prepare(task_of()).job
    assert (job.settings.epochs, len(job.valid), job.optimizer.param_vals.lr) == (2, 6, 0.5)
    assert (job.loss.param_vals.label_smoothing, job.callbacks[0].param_vals.gamma) == (0.1, 0.3)


def test_set_up_ops_equal_the_learners_arguments():
    loss, optimizer, schedule = t_loss("cross_entropy", label_smoothing=0.1), t_opt("sgd"), t_clbk("lr_constant")
    ops = around(nn("head"), po("torch_loss", loss), po("torch_optimizer", optimizer), po("torch_callbacks", schedule))
    ops.configure({"torch_optimizer.lr": 0.3})
    assert ops.param_set["opt.lr"] == 0.3
    arguments = around(nn("head"), loss=loss, optimizer=optimizer, callbacks=schedule, opt__lr=0.3)
    assert_identical(ops.train(task_of()), arguments.train(task_of()))
    assert optimizer.param_vals.lr == 0.001


def test_a_bare_graph_only_prepares_a_job():
    graph = around(nn("head")).graph
    [job] = graph.train(task_of())
    assert "1 epochs on 24 rows" in repr(job)
    with pytest.raises(tp.Error, match=r"as_learner|not trained"):
        graph.predict(task_of())


def global_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    modes = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
    return generators, modes, torch.get_num_threads(), (torch.tensor(1e-40) * 1).item()


@each_kind
def test_global_state_is_as_before_also_after_an_error(kind):
    before, threads = global_state(), torch.get_num_threads() + 1
    seen, callback = watch("on_begin", lambda ctx: torch.get_num_threads())
    fit(kind=kind, p=0.3, seed="random", validate=0.25, num_threads=threads, epochs=1, callbacks=callback).predict(
        task_of()
    )
    with pytest.raises(ZeroDivisionError):
        fit(kind=kind, num_threads=threads, callbacks=raising(ZeroDivisionError, 1))
    assert seen == [threads]
    assert global_state() == before


@each_kind
def test_the_seed_decides_everything(kind):
    learner = learner_of(kind, p=0.3, validate=0.25, seed="random")
    first, second = (learner.clone().train(task_of()) for _ in range(2))
    assert not torch.equal(flat(first), flat(second))
    torch.rand(3)
    with torch.no_grad():
        assert_identical(learner.configure(seed=first.model.seed).train(task_of()), first)


def test_training_works_within_inference_mode():
    with torch.inference_mode():
        learner = fit()
        assert torch.is_inference_mode_enabled()
    assert_identical(learner, fit())


def test_the_seed_covers_random_preprocessing():
    frame = frame_of()
    frame.loc[::2, "a"] = np.nan
    first, second = (learner_of(prepare=po("imputesample")).train(as_task(frame)) for _ in range(2))
    assert_identical(first, second)


@each_kind
def test_training_again_starts_afresh_and_printing_changes_nothing(kind):
    learner = learner_of(kind, p=0.3, norm=True).train(task_of("binary"))
    assert "weights after 3 epochs, seed 1" in repr(learner)
    assert_identical(learner.train(task_of()), fit(kind=kind, p=0.3, norm=True))


def test_a_summary_between_seeding_and_training_changes_nothing():
    body = nn("linear", out_features=3) >> nn("dropout", p=0.5)
    before = global_state()
    assert "linear" in str(body.summary([(None, 3)]))
    assert global_state() == before


@each_kind
def test_a_frame_sorted_by_class_trains_well_and_keeps_its_order(kind):
    frame = frame_of("binary", n=120).sort_values("y")
    learner = learner_of(kind, epochs=5, opt__lr=0.05, drop_last=True, batch_size=16).train(as_task(frame))
    response = learner.predict_newdata(frame).response
    assert response.index.equals(frame.index)
    assert (response == frame.y).mean() > 0.85


@each_kind
@pytest.mark.parametrize("target", ["multi", "binary", "regr"])
def test_predicting_twice_or_row_by_row_gives_the_same(kind, target):
    learner, frame = fit(target, kind, p=0.5, norm=True, batch_size_predict=2), frame_of(target).head(3)
    learner.network.train()

    def values(rows):
        prediction = learner.predict_newdata(rows)
        assert prediction.response.shape == (len(rows),)
        return prediction.response if target == "regr" else prediction.prob

    assert values(frame).equals(values(frame))
    np.testing.assert_allclose(pd.concat([values(frame[i : i + 1]) for i in range(3)]), values(frame), rtol=1e-5)


@each_kind
def test_new_data_are_matched_by_name_and_value(kind):
    frame = mixed_frame()
    learner = learner_of(kind, prepare=ppl("robustify")).train(as_task(frame))
    shuffled = frame.iloc[:, ::-1].assign(extra=1, kind=frame.kind.cat.reorder_categories(["w", "u", "v"]))
    assert learner.predict_newdata(shuffled).prob.equals(learner.predict_newdata(frame).prob)
    strange = frame.head(2).assign(kind=["new", None], flag=True, a=np.nan)
    assert np.isfinite(learner.predict_newdata(strange).prob).all(axis=None)
    with pytest.raises(tp.DataError, match="' A'"):
        learner.predict_newdata(frame.rename(columns={"a": " A"}))


@each_kind
@pytest.mark.parametrize("columns", [{"a": 1.0, "b": np.nan}, {"kind": ["u", "v", "w"] * 8}])
def test_degenerate_features_train_without_nan(kind, columns):
    task = as_task(frame_of()[["y"]].assign(**columns))
    learner = learner_of(kind, prepare=ppl("robustify")).train(task)
    assert np.isfinite(learner.predict(task).prob).all(axis=None)


@each_kind
def test_several_targets_labels_and_class_probabilities(kind):
    frame = frame_of(n=64).drop(columns="y")
    share = 1 / (1 + np.exp(-3 * frame.a))
    cases = [
        ("regr", tp.as_task_regr, {"s": 1000 * frame.a, "t": frame.b}, "response"),
        ("multi", tp.as_task_multilabel, {"s": frame.a > 0, "t": frame.b > 0}, "prob"),
        ("multi", tp.as_task_classif, {"s": share, "t": 1 - share}, "prob"),
    ]
    for target, make, columns, field in cases:
        task = make(frame.assign(**columns), ["s", "t"])
        predicted = getattr(learner_of(kind, target, opt__lr=0.05).train(task).predict(task), field)
        assert (predicted.corrwith(pd.DataFrame(columns).astype(float)) > 0.7).all()


class InPlace(torch.nn.Module):
    def forward(self, x):
        return x.mul_(2)


in_place = tp.pipeop_torch("nn_doubler", InPlace, shapes_out=same_shape)
liar = tp.pipeop_torch("nn_liar", torch.nn.Tanh, shapes_out=lambda shapes_in: [(shapes_in[0][0], 7)])


@pytest.mark.parametrize(
    ("layers", "error", "message"),
    [
        ([nn("linear", out_features=5)], tp.ShapeError, r'nn\("head"\)'),
        ([nn("head"), nn("softmax", dim=1)], tp.GraphError, "ends in a softmax"),
        ([nn("head"), nn("sigmoid")], tp.GraphError, "takes logits"),
        ([nn("relu")], tp.TrainingError, "no weights to train"),
        ([in_place(), nn("head")], tp.GraphError, "doubler changes its input in place"),
        ([nn("head"), [po("nop"), in_place()], nn("merge_sum")], tp.GraphError, "doubler changes its input in place"),
        ([liar(), nn("head")], tp.ShapeError, "liar"),
        ([nn("head"), po("torch_loss", "cross_entropy"), po("torch_loss", "l1")], tp.GraphError, "set already"),
    ],
)
def test_a_faulty_network_is_refused_before_the_first_step(layers, error, message):
    steps, callback = watch("on_batch_begin", lambda ctx: ctx.step)
    frame = frame_of().astype(dict.fromkeys("abc", "float32"))
    original = frame.copy(deep=True)
    with pytest.raises(error, match=message):
        around(*layers, callbacks=callback).train(as_task(frame))
    assert not steps
    assert frame.equals(original)


def test_mistakes_around_a_learner():
    with pytest.raises(tp.GraphError, match="must end in one model op"):
        tp.as_learner(po("torch_ingress_num") >> nn("head"))
    with pytest.raises(tp.ParamError, match="has a torch_loss op already"):
        around(nn("head"), po("torch_loss", "cross_entropy"), loss="cross_entropy")
    with pytest.raises(tp.TrainingError, match="not trained"):
        learner_of().predict(task_of())
    with pytest.raises(tp.DataError, match="is a 'regr' task"):
        learner_of().train(task_of("regr"))
    with pytest.raises(tp.DataError, match="at least two are needed"):
        learner_of().train(task_of(), np.flatnonzero(frame_of().y == "p"))
    with pytest.raises(tp.DataError, match="'b'"):
        learner_of().train(as_task(frame_of().assign(b=np.nan)))
    with pytest.raises(tp.DataError, match="no rows"):
        fit().predict_newdata(frame_of().head(0))


@each_kind
def test_a_pickled_learner_holds_no_training_rows(kind):
    learner = learner_of(kind, prepare=ppl("robustify"), epochs=1, batch_size=512, validate=0.2)
    small, large = (len(pickle.dumps(learner.train(as_task(mixed_frame(n))))) for n in (500, 5000))
    assert abs(large - small) < 100


def test_pickled_learners_predict_the_same_in_a_fresh_process(tmp_path):
    frame, loss = mixed_frame(), t_loss("cross_entropy", class_weight="balanced")
    learners = [
        learner_of(kind, prepare=ppl("robustify"), norm=True, loss=loss, callbacks="progress")
        for kind in ("graph", "mlp", "module")
    ]
    learners = [one.train(as_task(frame)) for one in (*learners, lrn("classif.torch_featureless", epochs=1))]
    (tmp_path / "learners").write_bytes(pickle.dumps((frame, learners)))
    script = (
        "import pickle, sys; frame, learners = pickle.load(open(sys.argv[1], 'rb'));"
        "pickle.dump([one.predict_newdata(frame).prob for one in learners], open(sys.argv[2], 'wb', 0))"
    )
    run_code(script, tmp_path / "learners", tmp_path / "found")
    for learner, prob in zip(learners, pickle.loads((tmp_path / "found").read_bytes()), strict=True):
        pd.testing.assert_frame_equal(prob, learner.predict_newdata(frame).prob)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_a_learner_from_a_gpu_unpickles_on_the_cpu():
    learner = fit(device="auto", validate=0.25)
    loaded = pickle.loads(pickle.dumps(learner))
    assert (learner.model.device.type != "cpu", loaded.model.device.type) == (True, "cpu")
    np.testing.assert_allclose(loaded.predict(task_of()).prob, learner.predict(task_of()).prob, atol=1e-4)


@each_kind
@pytest.mark.parametrize("epochs", [0, 2])
def test_the_history_has_a_row_an_epoch(kind, epochs):
    history = fit(kind=kind, epochs=epochs).history
    assert (list(history), history.epoch.tolist()) == (["epoch", "train.loss"], list(range(1, epochs + 1)))


def test_the_history_plot_has_a_panel_a_score():
    pytest.importorskip("matplotlib")
    learner = fit(epochs=5, eval_freq=2, validate=0.25, measures_valid="classif.ce")
    loss, error = learner.plot_history().axes
    assert (loss.get_ylabel(), error.get_ylabel()) == ("loss", "classif.ce")
    train, valid, best = loss.lines
    np.testing.assert_array_equal(train.get_xydata(), learner.history[["epoch", "train.loss"]])
    np.testing.assert_array_equal(valid.get_xydata(), learner.history[["epoch", "valid.loss"]].dropna())
    assert best.get_xdata()[0] == learner.model.best_epoch
    assert [line.get_label() for line in error.lines] == ["valid", "best epoch"]
