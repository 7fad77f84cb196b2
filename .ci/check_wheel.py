"""Install a built wheel without extras, outside the checkout, and use it there. Run it with `make wheel`.

The new environment gets links to this one's copies of the required packages, so torch is not downloaded again.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
WITHOUT_EXTRAS = """
import sys
from importlib.resources import files

import torchpipes as tp

assert tp.__file__.startswith(sys.prefix), tp.__file__
assert all((files(tp) / name).is_file() for name in ("py.typed", "__init__.pyi"))
for name in tp.__all__:
    getattr(tp, name)

task = tp.tsk("penguins")
learner = tp.lrn("classif.mlp", epochs=1).train(task)
tp.save(learner, "model.zip")
assert tp.load("model.zip").predict(task).prob.equals(learner.predict(task).prob)
uses = [
    ("plot", learner.plot_history),
    ("plot", learner.graph.plot),
    ("plot", learner.predict(task).plot),
    ("plot", tp.resample(task, learner, "holdout").plot),
    ("plot", tp.permutation_importance(learner, task, n_repeats=1).plot),
    ("onnx", lambda: tp.export_onnx(learner, "model.onnx")),
    ("vision", lambda: tp.as_lazy_tensor(["photo.jpg"])),
    ("tb", lambda: tp.lrn("classif.mlp", callbacks=tp.t_clbk("tb", path="logs")).train(task)),
    ("tune", lambda: tp.tune(task, learner.clone(p=tp.to_tune(0, 1)), "holdout", n_evals=1)),
]
for extra, use in uses:
    try:
        use()
    except ImportError as error:
        assert f'pip install "torchpipes[{extra}]"' in str(error), error
    else:
        sys.exit(f"The extra {extra} is installed, so this check shows nothing.")
"""


def required(requirements):
    """The installed distributions that these requirements need, directly or not."""
    found, pending = {}, [(Requirement(text), "") for text in requirements]
    while pending:
        wanted, extra = pending.pop()
        key = (wanted.name, frozenset(wanted.extras))
        if key not in found and (wanted.marker is None or wanted.marker.evaluate({"extra": extra})):
            found[key] = distribution(wanted.name)
            pending += [(Requirement(text), one) for text in found[key].requires or () for one in ("", *wanted.extras)]
    return found.values()


def link_requirements(environment):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    sources = {
        name: installed.locate_file(name)
        for installed in required(project["dependencies"])
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}
    }
    for name, source in sources.items():
        (packages / name).symlink_to(source)


def check(folder):
    def run(*command):
        subprocess.run(command, cwd=folder, check=True, env={**os.environ, "PYTHONPATH": ""})

    python, pip = folder / "venv/bin/python", (sys.executable, "-m", "pip", "--quiet")
    venv.create(folder / "venv", symlinks=True)
    link_requirements(folder / "venv")
    run(*pip, "wheel", "--no-deps", ROOT)
    run(*pip, "--python", python, "install", "--no-index", *folder.glob("torchpipes-*.whl"))
    run(python, shutil.copy(ROOT / "examples/iris.py", folder))
    run(python, "-c", WITHOUT_EXTRAS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
    print("The wheel works without extras.")
