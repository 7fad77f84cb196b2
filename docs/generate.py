"""Writes the reference and the key types from the registries, and the README's picture. Run it with `make docs`."""

import inspect
import re
from pathlib import Path

import torchpipes as tp
from torchpipes.params.param_set import describe_default
from torchpipes.params.schema import describe_type
from torchpipes.training.settings import TrainingParams

DOCS = Path(__file__).parent
KEY_TYPES = DOCS.parent / "torchpipes/registry/keys.py"
INTRODUCTION = """# Reference

Generated from the registries by `make docs`. `nn("linear")` is the op `nn_linear`; other ops come from `po`. An op has
the channels `input` and `output` unless others are listed. A constructor argument, marked *fixed*, may be positional
and cannot change later.
"""
# The ops' sections, by module. Those of other modules follow, under the module's name.
FAMILIES = {
    "ingress": "Ingress",
    "layers.dense": "Dense layers",
    "layers.ramps": "Ramps",
    "layers.activations": "Activations",
    "layers.normalization": "Normalization",
    "layers.windows": "Convolution and pooling",
    "layers.backbone": "Pretrained image models",
    "layers.recurrent": "Recurrent layers",
    "layers.attention": "Attention",
    "layers.ft_transformer": "FT-Transformer",
    "layers.padding": "Sequences of different lengths",
    "layers.tokens": "Embeddings and tokens",
    "layers.numeric": "Layers for numeric features",
    "layers.periodic": "Periodic embeddings",
    "layers.piecewise": "Piecewise-linear embeddings",
    "layers.ensemble": "Ensembles in one network",
    "layers.merge": "Merging and reducing",
    "layers.layout": "Tensor layout",
    "layers.indexing": "Indexing",
    "layers.einsum": "Products",
    "layers.wrappers": "Your own functions and modules",
    "block": "Blocks",
    "control": "Control flow",
    "model": "Training",
    "preprocessing.features": "Choosing and joining features",
    "preprocessing.scaling": "Scaling",
    "preprocessing.spacing": "Spacing",
    "preprocessing.encoding": "Encoding",
    "preprocessing.imputation": "Imputation",
    "preprocessing.dates": "Dates",
    "preprocessing.transformers": "Transformers",
    "preprocessing.rows": "Rows",
    "preprocessing.targets": "Targets",
    "transforms.trafos": "Transforming lazy tensors",
    "transforms.augmentation": "Augmentation",
    "transforms.custom": "Your own steps for lazy tensors",
}
SECTIONS = {
    "Learners": tp.mlr_learners,
    "Losses": tp.mlr3torch_losses,
    "Optimizers": tp.mlr3torch_optimizers,
    "Callbacks": tp.mlr3torch_callbacks,
    "Resamplings": tp.mlr_resamplings,
}
LISTS = {"Measures": tp.mlr_measures, "Prebuilt graphs": tp.mlr_graphs, "Tasks": tp.mlr_tasks}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def channels(kind):
    """The channels under the default constructor arguments, if they are not the usual ones."""
    if not issubclass(kind, tp.PipeOp) or any(field.is_required() for field in kind.Config.model_fields.values()):
        return ""
    op = kind()
    sides = [", ".join(f"`{channel.name}`" for channel in side) for side in (op.input, op.output)]
    return "" if sides == ["`input`", "`output`"] else f"Channels: {sides[0]} to {sides[1]}."


def entry(key, kind):
    fields = [(f"`{name}` *fixed*", field) for name, field in kind.Config.model_fields.items()]
    is_repeat = key in ("torch_model", "torch_model_regr")
    own = {
        name: f
        for name, f in kind.Params.model_fields.items()
        if not is_repeat or name not in TrainingParams.model_fields
    }
    fields += [(f"`{name}`", field) for name, field in own.items()]
    rows = [[name, f"`{describe_type(f)}`", f"`{describe_default(f)}`", f.description or ""] for name, f in fields]
    parts = [
        f"### {key}",
        inspect.cleandoc(kind.__doc__),
        channels(kind),
        "It has the parameters of `torch_model_classif`, less `threshold`." if is_repeat else "",
        table(["Name", "Type", "Default", "Meaning"], rows) if rows else "",
    ]
    return "\n\n".join(filter(None, parts))


def builtins(registry):
    return {key: registry[key] for key in registry.table().query("source == 'built-in'")["key"]}


def reference():
    sections = {title: [] for title in FAMILIES.values()}
    for key, kind in builtins(tp.mlr_pipeops).items():
        family = kind.__module__.removeprefix("torchpipes.pipeops.")
        sections.setdefault(FAMILIES.get(family, family), []).append(entry(key, kind))
    for title, registry in SECTIONS.items():
        short = {key: kind for key, kind in builtins(registry).items() if hasattr(kind, "short_for")}
        sections[title] = [entry(key, kind) for key, kind in builtins(registry).items() if key not in short]
        if short:
            rows = [[f"`{key}`", kind.__doc__] for key, kind in short.items()]
            sections[title] += ["### Short keys", table(["Key", "Meaning"], rows)]
    for title, registry in LISTS.items():
        rows = [[f"`{key}`", " ".join(made.__doc__.split())] for key, made in builtins(registry).items()]
        sections[title] = [table(["Key", "Meaning"], rows)]
    contents = " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in sections)
    body = [part for title, entries in sections.items() for part in (f"## {title}", *entries)]
    return "\n\n".join([INTRODUCTION.strip(), contents, *body]) + "\n"


def key_types():
    """One key a line, so that changes to different keys merge."""
    ops = list(builtins(tp.mlr_pipeops))
    keys = {
        "OpKey": [key for key in ops if not key.startswith("nn_")],
        "LayerKey": [key.removeprefix("nn_") for key in ops if key.startswith("nn_")],
        "LearnerKey": builtins(tp.mlr_learners),
        "MeasureKey": builtins(tp.mlr_measures),
    }
    lines = [
        '"""The built-in keys, for an editor to complete. Generated by `make docs`."""',
        "",
        "from typing import Literal",
    ]
    for name, listed in keys.items():
        lines += ["", f"{name} = Literal[", *(f'    "{key}",' for key in listed), "]"]
    return "\n".join(lines) + "\n"


def examples_in(page):
    """A page's Python blocks."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


if __name__ == "__main__":
    import matplotlib

    (DOCS / "reference.md").write_text(reference(), encoding="utf-8")
    KEY_TYPES.write_text(key_types(), encoding="utf-8")
    readme = {}
    exec(examples_in(DOCS.parent / "README.md")[0], readme)
    matplotlib.rcParams["svg.hashsalt"] = "torchpipes"  # the same ids in each run
    readme["graph"].plot(readme["task"]).savefig(DOCS / "penguins.svg", metadata={"Date": None})
