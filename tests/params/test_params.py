from typing import Any, Literal

import numpy as np
import pydantic
import pytest

import torchpipes as tp
from tests.graph.support import linear
from torchpipes import nn
from torchpipes.params import Probability, params_from_signature


class Sample(tp.PipeOp):
    default_id = "sample"

    class Config(tp.Params):
        slots: pydantic.PositiveInt = 1

    class Params(tp.Params):
        size: pydantic.PositiveInt = pydantic.Field(description="How wide.")
        rate: Probability = 0.5
        flag: bool = False
        mode: Literal["fast", "exact"] = "fast"
        window: tuple[int, int] = (0, 1)
        anything: Any = None

        @pydantic.model_validator(mode="after")
        def _window_fits(self):
            if self.window[1] > self.size:
                raise ValueError("The window must end within size.")
            return self


@pytest.mark.parametrize(
    ("name", "value", "rule"),
    [
        ("size", 0, "greater than 0"),
        ("size", 1.5, "valid integer"),
        ("size", True, "a number"),
        ("size", "3", "a number"),
        ("size", None, "valid integer"),
        ("rate", 1.1, "less than or equal to 1"),
        ("rate", float("nan"), "input should"),
        ("flag", "yes", "True or False"),
        ("mode", "slow", "'fast' or 'exact'"),
        ("window", ["1", True], "a number"),
        ("window", (1,), "required"),
    ],
)
def test_values_are_checked_when_set(name, value, rule):
    op = Sample()
    for set_it in (lambda: Sample(**{name: value}), lambda: op.param_set.values.update({name: value})):
        with pytest.raises(tp.ParamError, match=f"^sample: {name}=.* is invalid: .*{rule}"):
            set_it()
    assert op.param_set.values == {}


def test_an_invalid_default_is_reported():
    class Op(tp.PipeOp):
        class Params(tp.Params):
            size: int = pydantic.Field("wide", validate_default=True)

    with pytest.raises(tp.ParamError, match="size='wide' is invalid"):
        dict(Op().param_vals)


def test_numpy_numbers_and_lists_are_converted():
    values = Sample(size=np.int64(3), rate=np.float32(0.25), window=[1, 2]).param_vals
    assert (type(values.size), values.size, values.rate, values.window) == (int, 3, 0.25, (1, 2))


def test_required_and_related_values_are_checked_at_use():
    op = Sample(window=(0, 5))
    with pytest.raises(tp.ParamError, match="size must be set"):
        dict(op.param_vals)
    op.param_set["size"] = 2
    with pytest.raises(tp.ParamError, match="window must end within size"):
        dict(op.param_vals)
    op.param_set["size"] = 5
    assert op.param_vals.size == op.param_vals["size"] == 5


def test_set_values_and_defaults_are_told_apart():
    params = Sample(param_vals={"size": 2}, rate=0.1).param_set
    assert params.ids() == ["size", "rate", "flag", "mode", "window", "anything"]
    assert params.values == {"size": 2, "rate": 0.1}
    del params.values["rate"]
    assert (params.values, params["rate"], params.get_values()["mode"]) == ({"size": 2}, 0.5, "fast")
    params.values = {"flag": True}
    assert params.values == {"flag": True}
    assert "size" not in params.get_values()


def test_values_cannot_be_changed_from_outside():
    given = [1, [2]]
    op = Sample(size=1, anything=given)
    given[1].append(3)
    op.param_set["anything"].append(4)
    assert op.param_vals.anything == [1, [2]]
    with pytest.raises(AttributeError, match="read-only"):
        op.param_vals.size = 2
    with pytest.raises(AttributeError, match="read-only"):
        op.config.slots = 2


def test_the_table_comes_from_the_declaration():
    params = Sample(size=3).param_set
    assert list(params.table().loc["size"]) == ["int > 0", "required", "3", "How wide."]
    assert list(params.table()["type"])[1:5] == ["float >= 0, <= 1", "bool", "'fast' | 'exact'", "tuple[int, int]"]
    assert "float >= 0, <= 1" in repr(params)


def test_a_graphs_set_is_a_live_flat_view():
    graph = linear(2) >> nn("dropout")
    params = graph.param_set
    assert params.ids() == ["linear.out_features", "linear.bias", "dropout.p"]
    params.set_values({"dropout.p": 0.1}, linear__out_features=5)
    assert graph.shapes_out([(None, 3)]) == {"dropout.output": (None, 5)}
    graph.pipeops["dropout"].param_set["p"] = 0.2
    graph.add_pipeop(linear(9))
    assert params.values == {"linear.out_features": 5, "dropout.p": 0.2, "linear_1.out_features": 9}


def test_setting_several_values_is_all_or_nothing():
    graph = linear(2) >> nn("dropout")
    with pytest.raises(tp.ParamError, match="dropout: p=2"):
        graph.param_set.set_values({"linear.out_features": 5, "dropout.p": 2})
    assert graph.param_set.values == {"linear.out_features": 2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sample(sise=1), "no parameter 'sise'. Did you mean 'size'"),
        (lambda: tp.as_graph(Sample()).param_set.set_values(size=1), "Did you mean 'sample.size'"),
        (lambda: Sample().param_set.set_values(slots=2), "constructor argument, and cannot change"),
        (lambda: Sample().param_set.set_values([1]), "as a dict"),
        (lambda: Sample().param_set["size"], "is not set"),
        (lambda: Sample(0), "slots=0 is invalid"),
        (lambda: Sample(1, slots=1), "given twice"),
        (lambda: nn("linear", 8), "by name. .*out_features"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tp.ParamError, match=message):
        call()


def fields(*names):
    return pydantic.create_model("Params", __base__=tp.Params, **dict.fromkeys(names, (int, 1)))


@pytest.mark.parametrize(
    ("namespace", "message"),
    [
        ({"Params": fields("a"), "Config": fields("a")}, "in both Config and Params"),
        *(({"Params": fields(name)}, "is reserved") for name in ("id", "task", "shapes_in", "param_vals", "a__b")),
        ({"Config": fields("id")}, "is reserved"),
        ({"Params": dict}, "subclass of torchpipes.Params"),
    ],
)
def test_bad_declarations_are_refused_when_the_class_is_made(namespace, message):
    with pytest.raises(tp.ParamError, match=message):
        type("Op", (tp.PipeOpTorch,), namespace)


@pytest.mark.parametrize("name", ["values", "items", "copy", "schema", "validate", "model_size"])
def test_a_parameter_may_have_the_name_of_a_method(name):
    op = type("Op", (tp.PipeOp,), {"Params": fields(name)})(**{name: 4})
    assert getattr(op.param_vals, name) == 4
    assert dict(op.param_vals) == {name: 4}
    assert f"{name}=4" in repr(op)


def test_parameters_from_a_signature():
    def function(a: "pydantic.PositiveInt", b, *rest, c: int = None, d: "Absent" = 1, _e=2, **more): ...  # noqa: F821, RUF013

    schema = params_from_signature(function)
    assert dict(schema(a=1, b="x", c=None, d="y")) == {"a": 1, "b": "x", "c": None, "d": "y"}
    with pytest.raises(pydantic.ValidationError, match="greater than 0"):
        schema(a=0, b=0)


def test_help_lists_arguments_and_nested_parameters(capsys):
    tp.nn("block", tp.nn("linear")).help()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("block: ")
    assert {"  linear.out_features: int > 0", "  linear.bias: bool = True"} <= set(lines)
    assert any(line.startswith("  block (fixed): ") for line in lines)
