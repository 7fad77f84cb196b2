import types

import pytest

from tests.support import run_code
from torchpipes.runtime.description import contradiction, describe, without_state

IMPORTS = """
import argparse, dataclasses, enum, functools, logging, operator, os, threading, time, types
import numpy as np, pandas as pd, torch
import torchpipes as tp
"""


def run(script, value):
    """The globals of a user's script, with `value` in the place of `@@`."""
    namespace = {"__name__": "script", "helpers": types.ModuleType("helpers")}
    exec(IMPORTS + script.replace("@@", value), namespace)
    return namespace


def described(namespace):
    return describe({"f": namespace["f"]})


CHANGES = {
    "constant": "f = lambda x: x * @@",
    "keyword": "f = lambda x: g(x, a@@=0)",
    "default": "def f(x, *, a=@@): return a",
    "closure": "f = (lambda a: lambda x: a * x)(@@)",
    "global": "a = @@\nf = lambda x: [a * one for one in x]",
    "helper": "a = @@\ng = lambda: a + f()\nf = lambda: g()",
    "module of helpers": "helpers.a = @@\nf = lambda: helpers.a",
    "entry": "a = {'b': {'c': @@}}\nf = lambda: a['b'].get('c')",
    "keywords": "a = {'b': 0, 'c': @@}\nf = lambda: g(**a)",
    "further entry": "a = dict.fromkeys(range(@@))\nf = lambda: g(a)",
    "long dict": "a = dict.fromkeys(range(200), @@)\nf = lambda: g(a)",
    "text": "a = {'text @@'}\nf = lambda: a",
    "namespace": "a = argparse.Namespace(b=@@)\nf = lambda: g(a)",
    "enum": "a = enum.Enum('E', 'b c')(@@)\nf = lambda: a",
    "tensor": "a = torch.ones(3, 2).bfloat16().T * @@\nf = lambda: a.sum()",
    "array": "a = np.eye(60)\na[30, 31] = @@\nf = lambda: a",
    "frame": "a = pd.DataFrame({'b': ['x'] * 99 + ['@@'] + ['x'] * 99})\nf = lambda: a.b",
    "partial": "f = functools.partial(torch.clamp, min=@@)",
    "torch's function": "f = [0, torch.relu, torch.cos][@@]",
    "tensor's method": "f = [0, torch.Tensor.relu, torch.Tensor.cos][@@]",
    "ufunc": "f = [0, np.log1p, np.sqrt][@@]",
    "itemgetter": "f = operator.itemgetter(@@)",
    "decorated": "f = functools.cache(torch.no_grad()(lambda x: @@))",
    "attribute": "class F:\n def __call__(self): return self._a\nf = F()\nf._a = @@",
    "slot": "@dataclasses.dataclass(slots=True)\nclass F:\n a: int\nf = F(@@)",
    "bound method": "class F:\n def g(self): pass\na = F()\na.b = @@\nf = a.g",
    "base class": "class G:\n a = @@\nclass f(G): pass",
    "property": "class f:\n @property\n def a(self): return @@",
    "forward": "class F(torch.nn.Module):\n def forward(self): return @@\nf = torch.nn.Sequential(F())",
    "setting": "f = torch.nn.Sequential(torch.nn.LeakyReLU(@@))",
    "optional weight": "f = torch.nn.Linear(2, 2, bias=@@ == 1)",
    "buffer": "f = torch.nn.CrossEntropyLoss(torch.tensor([1.0, @@]))",
    "teacher": "torch.manual_seed(@@)\na = torch.nn.Linear(2, 2).eval()\nf = lambda x: a(x)",
    "made op": "class F(torch.nn.Module):\n def forward(self, x): return @@\nf = tp.pipeop_torch('a', F)()",
    "tuned function": "f = tp.to_tune([abs, lambda x: @@])",
    "estimator": "from sklearn.linear_model import Ridge\nf = tp.as_learner(Ridge(@@))",
}
NO_CHANGES = {
    "docstring": "def f(x):\n 'Version @@'\n return x",
    "unread global": "a = @@\nf = lambda x: x.a",
    "unread option": "a = argparse.Namespace(b=0, epochs=@@)\nf = lambda: a.b",
    "unread entry": "a = {'b': 0, 'epochs': @@}\nf = lambda: a['b'] + a.get('b')",
    "counter": "a = @@\ndef f():\n global a\n a += 1",
    "log": "a = [0] * @@\nf = lambda x: a.append(x)",
    "handles": "a = logging.getLogger('@@'), threading.Lock(), np.random.default_rng(@@)\nf = lambda: a",
    "initial weights": "torch.manual_seed(@@)\nf = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LazyLinear(2))",
    "progress": "f = tp.lrn('regr.mlp', progress=@@ == 1)",
}


@pytest.mark.parametrize("script", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(script):
    first, again, other = (described(run(script, value)) for value in "112")
    assert first == again
    assert contradiction(first, other) and contradiction(other, first)


@pytest.mark.parametrize("script", NO_CHANGES.values(), ids=NO_CHANGES)
def test_what_cannot_change_the_result_does_not_count(script):
    assert described(run(script, "1")) == described(run(script, "2"))


def test_what_a_run_changes_is_forgotten():
    script = """
class F:
    def __call__(self):
        self.calls += 1
        self.times.insert(0, {"at": time.perf_counter_ns(), "by": self})
f = F()
f.calls, f.times, f.rate = 0, [], @@
f()
"""
    namespace = run(script, "1")
    start = described(namespace)
    namespace["f"]()
    kept = without_state(start, described(namespace))
    assert contradiction(kept, described(namespace)) is contradiction(kept, described(run(script, "1"))) is None
    assert contradiction(kept, described(run(script, "2"))) == "its f.rate was 1, not 2"


def test_text_is_not_stored():
    assert "hunter2" not in repr(described(run("password = 'hunter2'\nf = lambda: password", "")))


def test_another_process_gives_the_same_description():
    script = """
from torchpipes.runtime.description import describe
names = set("abcdef")
table, marker = dict.fromkeys(names), object()
f = lambda x: (x in {"a", "b", "c", "d"}, names, table, marker)
facts = sorted(describe({"f": f}).items())
"""
    printed = run_code(f"{script}print(facts)", PYTHONHASHSEED="1")
    assert printed.strip() == repr(run(script, "")["facts"])
