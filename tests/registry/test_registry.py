import pytest

import torchpipes as tp
from tests.graph.support import MadeLinear, WrittenLinear, linear
from tests.support import run_code
from torchpipes import mlr_pipeops, nn, po

REGISTRIES = [
    (tp.mlr_pipeops, tp.po, "nn_relu"),
    (tp.mlr_graphs, tp.ppl, "robustify"),
    (tp.mlr_learners, tp.lrn, "classif.mlp"),
    (tp.mlr_tasks, tp.tsk, "iris"),
    (tp.mlr_measures, tp.msr, "classif.acc"),
    (tp.mlr_resamplings, tp.rsmp, "holdout"),
    (tp.mlr3torch_losses, tp.t_loss, "cross_entropy"),
    (tp.mlr3torch_optimizers, tp.t_opt, "adam"),
    (tp.mlr3torch_callbacks, tp.t_clbk, "progress"),
]


@pytest.fixture(autouse=True)
def no_user_keys(monkeypatch):
    monkeypatch.setattr(mlr_pipeops, "added", {})


@pytest.mark.parametrize(("registry", "lookup", "key"), REGISTRIES, ids=[case[2] for case in REGISTRIES])
def test_each_registry_lists_makes_and_suggests(registry, lookup, key):
    assert key in registry
    assert list(registry.table()["key"]) == list(registry) == sorted(registry.keys())
    assert len(registry) == len(registry.keys())
    assert key in repr(registry)
    assert type(lookup(key)) is type(registry.get(key))
    with pytest.raises(tp.RegistryError, match=f"Did you mean '{key}'"):
        lookup(key + "x")


@pytest.mark.parametrize(
    ("make", "id"),
    [
        (lambda: po("nn_relu"), "nn_relu"),
        (lambda: po("nn_relu_3"), "nn_relu_3"),
        (lambda: nn("relu"), "relu"),
        (lambda: nn("relu_6"), "relu_6"),
        (lambda: nn("relu_6", id="mine"), "mine"),
        (lambda: po(nn("relu"), id="twin"), "twin"),
        (lambda: tp.t_opt("adam_2"), "adam_2"),
    ],
)
def test_ids_from_keys(make, id):
    assert make().id == id


def test_a_numeric_suffix_is_not_part_of_the_key():
    assert type(nn("relu_6")) is type(nn("relu")) is not type(nn("relu6"))


def test_lookups_give_independent_objects():
    first = linear(2)
    second = po(first, out_features=3)
    assert [op.param_set.values.get("out_features") for op in (first, second, nn("linear"))] == [2, 3, None]


def test_plural_lookups():
    assert [op.id for op in tp.pos(["nop", "scale"])] == ["nop", "scale"]
    assert [(op.id, op.param_vals.p) for op in tp.pos({"a": "nn_dropout"}, p=0.1)] == [("a", 0.1)]
    assert [measure.id for measure in tp.msrs("classif.ce")] == ["classif.ce"]


def test_adding_a_key_again_replaces_it():
    mlr_pipeops.add("nn_my_linear", MadeLinear)
    assert (type(nn("my_linear")), nn("my_linear").id) == (MadeLinear, "my_linear")
    row = mlr_pipeops.table().set_index("key").loc["nn_my_linear"]
    assert list(row) == ["user", "out_features", "A linear map."]
    mlr_pipeops.add("nn_my_linear", WrittenLinear)
    assert type(nn("my_linear")) is WrittenLinear
    mlr_pipeops.remove("nn_my_linear")
    assert "nn_my_linear" not in mlr_pipeops


def test_a_builtin_key_needs_overwrite_and_returns_on_removal():
    builtin = type(nn("linear"))
    with pytest.raises(tp.RegistryError, match="overwrite=True"):
        mlr_pipeops.add("nn_linear", MadeLinear)
    mlr_pipeops.add("nn_linear", MadeLinear, overwrite=True)
    assert type(nn("linear")) is MadeLinear
    mlr_pipeops.remove("nn_linear")
    assert type(nn("linear")) is builtin


def test_a_registered_object_is_copied_in_and_out():
    op = linear(64)
    mlr_pipeops.add("nn_wide", op)
    op.param_set["out_features"] = 1
    nn("wide").param_set["out_features"] = 2
    assert nn("wide", out_features=3).param_vals.out_features == 3
    assert nn("wide").param_vals.out_features == 64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn("lineer"), "Did you mean 'nn_linear'"),
        (lambda: po("linear"), "Did you mean 'nn_linear'"),
        (lambda: tp.msr("acc"), "Did you mean 'classif.acc'"),
        (lambda: tp.tsk("zzzz"), "^There is no 'zzzz' among the tasks. Available: .*'iris'"),
        (lambda: nn("nop"), r"Use po\('nop'\)"),
        (lambda: tp.rsmp("cv_5"), "Did you mean 'cv'"),
        (lambda: tp.tsk(["iris"]), "is a string, got a list"),
        (lambda: po(3), "Expected a key"),
        (lambda: po(MadeLinear), "Expected a key"),
        (lambda: nn(None), "takes a key"),
        (lambda: mlr_pipeops.add("", MadeLinear), "non-empty string"),
        (lambda: mlr_pipeops.add("nn_x", None), "a class, a function or an object"),
        (lambda: mlr_pipeops.remove("nn_relu"), "was not added"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tp.RegistryError, match=message):
        call()


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        *((error, ValueError) for error in (tp.ShapeError, tp.ParamError, tp.GraphError, tp.DataError, tp.LoadError)),
        (tp.TrainingError, RuntimeError),
        (tp.RegistryError, KeyError),
    ],
)
def test_errors_are_ours_and_builtin(error, builtin):
    assert {tp.Error, builtin} < set(error.__mro__)


def test_plugins_load_on_first_use_and_a_broken_one_harms_no_other(tmp_path):
    (tmp_path / "extra_ops.py").write_text(
        "import torch, torchpipes as tp\n"
        "Squash = tp.pipeop_torch('nn_squash', torch.nn.Tanh)\n"
        "wide = tp.nn('linear', out_features=7)\n"
    )
    (tmp_path / "broken_ops.py").write_text("raise ImportError('a dependency is missing')")
    metadata = tmp_path / "extra_ops-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: extra-ops\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[torchpipes.pipeops]\nnn_squash = extra_ops:Squash\nnn_wide = extra_ops:wide\n"
        "nn_broken = broken_ops:Op\nnn_relu = broken_ops:Op\nnn_bare = extra_ops\n"
    )
    code = """
        import sys
        import torchpipes as tp
        print(sorted({"pandas", "sklearn", "sympy"} & set(sys.modules)))
        print("nn_squash" in tp.mlr_pipeops, "extra_ops" in sys.modules)
        print((tp.nn("wide") >> tp.nn("relu") >> tp.nn("squash")).ids())
        table = tp.mlr_pipeops.table().set_index("key")
        print(table.source["nn_squash"], table.source["nn_relu"])
        print(table.description["nn_bare"])
        try:
            tp.nn("broken")
        except tp.RegistryError as error:
            print(error)
    """
    heavy_imports, lazily, ids, sources, bare, broken = run_code(code, path=tmp_path).splitlines()
    assert (heavy_imports, lazily) == ("[]", "True False")
    assert (ids, sources) == ("['wide', 'relu', 'squash']", "plug-in built-in")
    assert "must be a class, a function or an object" in bare
    assert broken == "The plug-in 'broken_ops:Op' for 'nn_broken' fails to load: a dependency is missing"
