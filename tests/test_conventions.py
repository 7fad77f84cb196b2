import ast

from tests.support import ROOT


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', None) or ''}.{alias.name}" for alias in node.names)


def test_nothing_imports_from_a_test_file():
    paths = sorted(ROOT.glob("tests/**/*.py"))
    test_files = {path.stem for path in paths if path.stem.startswith("test_")}
    found = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in paths
        for name in imported_names(path)
        if test_files.intersection(name.split("."))
    ]
    assert not found, "move what is shared to a support.py or a cases.py"
