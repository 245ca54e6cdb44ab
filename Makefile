PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: demo test lint bench gpu

demo: $(VENV)/.package  ## Race the optimizers on MNIST digits.
	$(BIN)/coinstep compare

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev  ## Measure the step figures of docs/performance.md again, and redraw the page.
	$(BIN)/python benchmarks/step/speed.py --shapes tiny many convnet medium large \
		--dtypes float32 bfloat16 float16 --out benchmarks/step/results.json
	$(BIN)/python benchmarks/step/page.py

# Installs nothing: $(PYTHON) needs CUDA torch, numba, platformdirs, pytest, hypothesis, expecttest,
# parameterfree, prodigyopt and schedulefree. pytest-xdist, if present, shares the compiling.
gpu: export PYTHONPATH := src
gpu: export COINSTEP_TEST_DEVICE := cuda
gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	$(PYTHON) -m pytest -q $$($(PYTHON) -c "import xdist; print('-n 8')" 2>/dev/null) \
		tests/contract tests/test_accelerator.py tests/test_backward.py tests/test_properties.py \
		tests/test_references.py tests/test_torch_parity.py
	$(PYTHON) benchmarks/step/speed.py --device cuda --executor triton --shapes many large
	$(PYTHON) benchmarks/step/speed.py --device cuda --executor triton --shapes billion --optimizers AdamW
	$(PYTHON) benchmarks/step/overhead.py

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --upgrade "pip>=25.1"
	$(BIN)/python -m pip install -q $(TORCH) --editable .
	touch $@

# The tests want only timm's schedules, not the torchvision that it would bring.
$(VENV)/.dev: $(VENV)/.package
	$(BIN)/python -m pip install -q $(TORCH) --group dev
	$(BIN)/python -m pip install -q --no-deps timm
	touch $@
