import re
import runpy
from pathlib import Path

import pytest

import torchpipes as tp
from docs.generate import KEY_TYPES, examples_in, key_types, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if examples_in(page) and page.name != "vision.md"]  # tests/vision runs that one


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(tp.mlr_pipeops)
    yield
    for key in set(tp.mlr_pipeops) - before:
        tp.mlr_pipeops.remove(key)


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


def test_every_public_name_has_a_docstring():
    assert [name for name in tp.__all__ if not getattr(tp, name).__doc__] == []


def test_the_reference_has_every_op():
    assert set(tp.mlr_pipeops) <= set(re.findall(r"^### (\S+)$", reference(), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)$", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
