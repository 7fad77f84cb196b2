import dataclasses
import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest

import torchpipes as tp
from docs.generate import KEY_TYPES, examples_in, key_types, reference
from torchpipes.registry import lookups
from torchpipes.registry.dictionary import Registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if examples_in(page) and page.name != "vision.md"]  # tests/vision runs that one


CALLABLES = [name for name in tp.__all__ if callable(getattr(tp, name))]


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for registry in vars(lookups).values():
        if isinstance(registry, Registry):
            monkeypatch.setattr(registry, "added", {})


def has_own_arguments(public):
    """Results are dataclasses, which users do not make."""
    return not inspect.isclass(public) or ("__init__" in vars(public) and not dataclasses.is_dataclass(public))


@pytest.mark.parametrize("name", [name for name in CALLABLES if has_own_arguments(getattr(tp, name))])
def test_a_public_name_documents_its_arguments_and_its_result(name):
    public = getattr(tp, name)
    signature, text = inspect.signature(public), inspect.cleandoc(public.__doc__)
    documented = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, *]+):", text, re.MULTILINE)))
    assert set(signature.parameters) <= set(documented)
    assert inspect.isclass(public) or signature.return_annotation in (None, "None") or "Returns:" in text


@pytest.mark.parametrize("name", CALLABLES)
def test_the_example_of_a_public_name_runs(name):
    test = doctest.DocTestParser().get_doctest(getattr(tp, name).__doc__, {"tp": tp}, name, None, None)
    assert any(name in example.source for example in test.examples)
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test).failed


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_and_their_assertions_hold(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples_in(page)), encoding="utf-8")
    assert "tp" in runpy.run_path(str(script))


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_an_example_script_trains_a_good_model(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert float(re.search(r"held-out accuracy: (\S+)", capsys.readouterr().out)[1]) >= 0.9


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == reference(), "run `make docs`"


def test_the_key_types_are_up_to_date():
    assert KEY_TYPES.read_text(encoding="utf-8") == key_types(), "run `make docs`"


def test_the_reference_has_every_op():
    assert set(tp.mlr_pipeops) <= set(re.findall(r"^### (\S+)$", reference(), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)$", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
