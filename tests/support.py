"""Other processes: running code in a fresh one, and ending joblib's."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from joblib.externals.loky import get_reusable_executor

ROOT = Path(__file__).parents[1]


def run_python(*arguments, path=None, cwd=None, **variables):
    """What a new interpreter prints. It can import these tests and the folder `path`, and has these variables set."""
    folders = filter(None, [path, ROOT, os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **variables}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)


@contextmanager
def ending_workers():
    """joblib keeps its processes for reuse, and with them threads, which slow the fits of later tests."""
    try:
        yield
    finally:
        get_reusable_executor(reuse=True).shutdown()
