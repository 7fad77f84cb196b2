PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
SHELL := bash

.PHONY: demo test test-vision test-lowest lint docs bench bench-images

demo: .venv/installed
	$(BIN)/python examples/iris.py

# The tests start some thirty processes, each of which would compile the package where Python keeps no bytecode.
test: lint
	$(BIN)/python -m compileall -q torchpipes
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile

# The vision tests, and those that depend most on torch's internals, on the newest torch.
test-vision: .venv-vision/installed
	.venv-vision/bin/pytest tests/vision/test_*.py tests/data/lazy tests/pipeops/transforms tests/runtime/test_internals.py \
		tests/pipeops/layers/test_{every_op,sequences,crf}.py tests/training/steps/test_{fast,convolutions}.py \
		tests/training/test_{checkpoints,streaming}.py

# What touches each dependency most, on the lowest versions that pyproject.toml declares.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -W ignore tests/params tests/test_end_to_end.py tests/data/test_reading.py \
		tests/pipeops/preprocessing/test_preprocessing.py tests/training/test_checkpoints.py tests/outputs/test_calibration.py \
		tests/evaluation/test_storage.py tests/runtime/test_internals.py tests/saving/test_version1.py \
		tests/export/test_onnx_features.py tests/vision/test_backbones.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py

.PHONY: site wheel

site: .venv/installed
	$(BIN)/mkdocs build --strict

wheel: .venv/installed
	$(BIN)/python .ci/check_wheel.py

bench: .venv/installed bench-images
	$(BIN)/pip install --quiet --editable ".[dev,bench]"
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/training.py small medium --no-peers --threads 1 --options plain compile bfloat16
	$(BIN)/python benchmarks/prediction.py
	$(BIN)/python benchmarks/resampling.py
	$(BIN)/python benchmarks/graphs.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/saving.py

# In the vision environment, since skorch augments with torchvision.
bench-images: .venv-vision/installed
	.venv-vision/bin/pip install --quiet --editable ".[dev-vision,bench-images]"
	.venv-vision/bin/python benchmarks/images.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv-vision/installed: pyproject.toml
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/pip install --quiet --editable ".[dev-vision]"
	touch $@

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python .ci/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[dev-lowest]"
	touch $@
