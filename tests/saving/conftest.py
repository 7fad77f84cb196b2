import pytest

import torchpipes as tp


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    for name in dir(tp):
        if name.startswith(("mlr_", "mlr3torch_")):
            monkeypatch.setattr(getattr(tp, name), "added", {})
