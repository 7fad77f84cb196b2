import io
import json
import random
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier

import torchpipes as tp
from tests.saving.support import QUICK, TASKS, manifest_of, replace_in, rewrite
from torchpipes import nn, po, ppl
from torchpipes.saving.files import FORMS


@pytest.fixture(scope="module")
def whole():
    recurrent = nn("unsqueeze", dim=1) >> nn("gru", hidden_size=2, num_layers=1) >> nn("flatten")
    body = nn("linear", out_features=7) >> nn("block", nn("relu"), n_blocks=3) >> nn("fn", torch.tanh)
    body = body >> nn("module", torch.nn.Identity) >> recurrent >> nn("head")
    graph = po("select", selector=["visits", "city"]) >> po("encode") >> po("copy", 1) >> po("torch_ingress_num")
    return tp.as_learner(graph >> body >> po("torch_model_classif"), **QUICK).train(TASKS["classif"])


@pytest.fixture(scope="module")
def saved(whole, tmp_path_factory):
    tp.save(whole, path := tmp_path_factory.mktemp("whole") / "model.zip")
    return path


@pytest.fixture
def path(saved, tmp_path):
    return shutil.copy(saved, tmp_path / "model.zip")


def test_a_file_that_is_cut_off_anywhere_is_refused(path):
    data = path.read_bytes()
    for size in [*range(0, len(data), len(data) // 20), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(tp.LoadError, match="cannot be read as a model: it is cut off"):
            tp.load(path)


def test_an_edited_description_is_refused(path):
    replace_in(path, '"torch.tanh"', '"torch.sinh"', reseal=False)
    with pytest.raises(tp.LoadError, match="checksum"):
        tp.load(path)


@pytest.mark.parametrize(("compression", "message"), [(zipfile.ZIP_STORED, "checksum"), (zipfile.ZIP_LZMA, "larger")])
def test_weights_that_were_edited_and_zipped_again_are_refused(path, compression, message):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[:-4] + b"1234" if name.startswith("tensors") else old.read(name))
    with pytest.raises(tp.LoadError, match=message):
        tp.load(path)


def test_other_files_are_refused_by_what_they_are(tmp_path):
    torch.save({}, tmp_path / "weights.pt")
    for other, message in [
        (Path(__file__).parents[1] / "training/checkpoint_v1.zip", "is a 'checkpoint' file"),
        (tmp_path / "weights.pt", "manifest.json"),
        (tmp_path / "absent.zip", "No such file"),
    ]:
        with pytest.raises(tp.LoadError, match=message):
            tp.load(other)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2. Upgrade torchpipes"),
        ('"codebook"', '"hologram"', "'hologram', which this version of torchpipes does not know"),
        ('"out_features": 7', '"out_features": 8', "weights do not fit"),
        ('"head.bias"', '"tail.bias"', "weights do not fit"),
        ('"out_features": 7', '"out_features": 16000000', "more bytes than its weights account for"),
        ('"sizes": [null, 4]', '"sizes": [null, 400000000]', "an axis may have 16,777,216 entries"),
        ('"n_inputs": null', '"n_inputs": 400000000', "at most 100,000 channels"),
        ('"n_blocks": 3', '"n_blocks": 1000000', "more ops than its weights account for"),
        ('"num_layers": 1', '"num_layers": 100000000', "more tensors than its weights account for"),
        ('"outnum": 1', '"outnum": 40000', "more ops than its weights account for"),
        ('{"tensor": "4"}', '{"tensor": "5"}', "KeyError"),
        ('"n_blocks": 3', '"n_blocks": ' + "[" * 300 + "]" * 300, "nested too deeply"),
        ('"n_blocks": 3', '"n_blocks": ' + "[" * 100_000 + "]" * 100_000, "Recursion"),
        ('"head"', '"x = 1; y"', "not an identifier"),
        ('"head"', '"__class__"', "has '__'"),
        *(('"torch.tanh"', f'"{key}"', f"needs the function or class '{key}'") for key in ("torch.load", "this.s")),
        ('"nn_linear"', '"this.Linear"', "needs 'this.Linear'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_description_with_a_fitting_checksum_is_not_trusted(path, old, new, message):
    replace_in(path, old, new)
    with pytest.raises(tp.LoadError, match=message):
        tp.load(path)
    assert "this" not in sys.modules


ZONED = "datetime64[ns, dateutil/UTC]"


@pytest.mark.parametrize(
    "content",
    [
        {"timestamp": {"text": "2024-01-01T00:00:00+00:00", "zone": "dateutil/UTC"}},
        {"column": {"kind": "date", "timezone": "dateutil/UTC"}},
        {"dtype": {"name": ZONED}},
        {"dtype": {"name": [ZONED]}},
        {"index": {"values": [], "dtype": ZONED, "name": None}},
        {"series": {"values": [], "dtype": ZONED}},
        {"frame": {"columns": {"map": {"x": []}}, "dtypes": [ZONED], "index": []}},
    ],
    ids=lambda content: next(iter(content)),
)
def test_a_time_zone_is_never_read_from_a_path(content, path):
    rewrite(path, {"kind": "model", "version": 1, "content": content})
    with pytest.raises(tp.LoadError, match=r"time zone|not stored"):
        tp.load(path)


def test_a_file_of_something_else_is_refused(path):
    rewrite(path, {"kind": "model", "version": 1, "content": [1]})
    with pytest.raises(tp.LoadError, match="holds a list"):
        tp.load(path)


def test_a_graph_that_could_not_be_loaded_is_not_saved(tmp_path):
    body = nn("block", nn("block", po("nop"), n_blocks=50), n_blocks=50) >> nn("head")
    learner = tp.as_learner(ppl("robustify") >> po("torch_ingress_num") >> body >> po("torch_model_classif"), **QUICK)
    with pytest.raises(tp.SaveError, match="more ops than its weights account for"):
        tp.save(learner.train(TASKS["classif"]), tmp_path / "model.zip")


@pytest.mark.parametrize(("field", "value"), [("left", 0), ("left", 1000), ("feature", 1000)])
@pytest.mark.parametrize("is_boosted", [False, True])
def test_a_tree_that_points_outside_itself_does_not_load(is_boosted, field, value, tmp_path):
    estimator = HistGradientBoostingClassifier(max_iter=1) if is_boosted else DecisionTreeClassifier(max_depth=2)
    learner = tp.as_learner(estimator).train(tp.tsk("iris"))
    if is_boosted:
        learner.estimator._predictors[0][0].nodes[field.replace("feature", "feature_idx")][0] = value
    else:
        getattr(learner.estimator.tree_, field.replace("left", "children_left"))[0] = value
    with pytest.raises(tp.SaveError, match="would not load: a tree in it points outside"):
        tp.save(learner, tmp_path / "model.zip")


def test_the_manual_has_every_tag():
    manual = (Path(__file__).parents[2] / "docs/saving.md").read_text(encoding="utf-8")
    first_column = "".join(line.split("|")[1] for line in manual.splitlines() if line.startswith("|"))
    assert [form.tag for form in FORMS if f"`{form.tag}`" not in first_column] == []


def places(data):
    """Each container in JSON data, with each of its keys."""
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def test_a_mutated_description_loads_or_raises_load_error(path, tmp_path):
    rng, text, outcomes = random.Random(0), manifest_of(path), []
    odd = [None, True, -1, 0, 10**9, 10**30, 0.5, "", "nn_block", "a" * 1000, [], {}, {"float": "nan"}, {"map": {}}]
    for _ in range(100):
        manifest = json.loads(text)
        everywhere = list(places(manifest))
        (container, key), (other, other_key) = rng.sample(everywhere, 2)
        choices = [rng.choice(odd), json.loads(json.dumps(other[other_key]))]
        container[key] = rng.choice([*choices, {rng.choice(FORMS).tag: container[key]}])
        if rng.random() < 0.2:
            del container[key]
        rewrite(path, manifest, to=tmp_path / "mutant.zip")
        try:
            outcomes.append(isinstance(tp.load(tmp_path / "mutant.zip"), tp.Learner))
        except tp.LoadError:
            outcomes.append(None)
    assert set(outcomes) == {None, True}


def test_changed_bytes_never_give_another_model(whole, path):
    rng, data = np.random.default_rng(0), np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(100):
        mutant = data.copy()
        mutant[rng.integers(len(data), size=rng.integers(1, 4))] ^= np.uint8(rng.integers(1, 256))
        path.write_bytes(mutant.tobytes())
        try:
            loaded = tp.load(path)
        except tp.LoadError:
            continue
        assert repr(loaded.graph_model) == repr(whole.graph_model)
        torch.testing.assert_close(loaded.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)
