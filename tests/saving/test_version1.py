"""The files in version1/ were written by the first release. Never write them again: they must load as they are."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp

FOLDER = Path(__file__).parent / "version1"
TABLE = pd.DataFrame(
    {
        "age": [31.5, None, 77.0],
        "visits": [2, 0, 30],
        "rooms": [1.0, 2.0, None],
        "city": ["Lima", None, "Pune"],
        "member": [True, False, True],
        "day": pd.to_datetime(["2024-02-29", "2024-12-24", "2031-07-01"]),
    }
)


def tensors(shapes):
    """Three rows for each column, of floats or of codes."""
    columns = {}
    for name, (shape, is_float) in shapes.items():
        waves = torch.arange(3 * math.prod(shape), dtype=torch.float64).sin().reshape(3, *shape)
        columns[name] = tp.as_lazy_tensor(waves.float() if is_float else (waves > 0).long())
    return pd.DataFrame(columns)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.zip")), ids=lambda path: path.stem)
def test_a_kept_file_predicts_what_it_did(path):
    kept = json.loads((FOLDER / "predictions.json").read_text())[path.stem]
    data = tensors(kept["tensors"]) if "tensors" in kept else TABLE
    np.testing.assert_allclose(tp.load(path).predict_newdata(data).values, kept["values"], rtol=1e-4, atol=1e-5)
