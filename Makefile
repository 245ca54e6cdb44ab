PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# This torch, TensorFlow and Keras's h5py have no build for Python 3.15, hence .python-version.
# The demo also runs on 3.15, with the latest torch.
TORCH := "torch==2.13.0; python_version < '3.15'"

.PHONY: demo test test-stand-in lint bench bench-avx2 gpu

demo: $(VENV)/.package  ## Race the optimizers on MNIST digits.
	$(BIN)/coinstep compare

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-stand-in: $(VENV)/.dev  ## The contract on a second device. It takes several times as long.
	COINSTEP_TEST_DEVICE=sim $(BIN)/python -m pytest -q -n 2 tests/base/contract

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(VENV)/.dev  ## Measure the step figures of docs/performance.md again, and redraw the page.
	$(BIN)/python benchmarks/step/speed.py --shapes tiny many convnet medium large \
		--dtypes float32 bfloat16 float16 --out benchmarks/step/results.json
	$(BIN)/python benchmarks/step/page.py
	$(BIN)/python benchmarks/fill.py docs/performance.md changing $(BIN)/python benchmarks/step/changing.py
	$(BIN)/python benchmarks/fill.py docs/performance.md fusion $(BIN)/python benchmarks/step/fusion.py
	$(BIN)/python benchmarks/fill.py docs/gpu.md budgets $(BIN)/python benchmarks/step/budgets.py

bench-avx2: export ATEN_CPU_CAPABILITY := avx2
bench-avx2: export NUMBA_CPU_NAME := haswell
bench-avx2: export NUMBA_CPU_FEATURES := +avx,+avx2,+fma,+f16c
bench-avx2: $(VENV)/.dev
	$(BIN)/python benchmarks/fill.py docs/performance.md avx2 $(BIN)/python benchmarks/step/speed.py \
		--optimizers AdamW COCOB --shapes many convnet

# Tests and measures on a GPU, and writes the tables of docs/gpu.md. Each part also runs alone.
# Installs nothing: $(PYTHON) needs CUDA torch, numba, platformdirs, pytest, hypothesis, expecttest,
# safetensors, parameterfree, prodigyopt and schedulefree. pytest-xdist shares the compiling.
GPU_PARTS := gpu-contract gpu-kernels gpu-steps gpu-auto gpu-adamw gpu-muon
GPU_TEST = $(PYTHON) -m pytest -q $$($(PYTHON) -c "import xdist; print('-n 8')" 2>/dev/null)
GPU_TABLE = $(PYTHON) benchmarks/fill.py docs/gpu.md
.PHONY: $(GPU_PARTS)
$(GPU_PARTS): export PYTHONPATH := src
$(GPU_PARTS): export COINSTEP_TEST_DEVICE := cuda

gpu: $(GPU_PARTS)

gpu-contract:
	$(GPU_TEST) tests/base/contract

gpu-kernels:
	$(GPU_TEST) tests/engine tests/base/test_backward.py tests/optimizers/test_auto_reference.py \
		tests/optimizers/test_references.py tests/optimizers/test_torch_parity.py

gpu-steps:
	$(GPU_TABLE) steps $(PYTHON) benchmarks/step/speed.py --device cuda --shapes many large \
		--dtypes float32 bfloat16

gpu-auto:
	$(GPU_TABLE) training $(PYTHON) benchmarks/gpu.py Auto

gpu-adamw:
	$(GPU_TABLE) training $(PYTHON) benchmarks/gpu.py AdamW

gpu-muon:
	$(GPU_TABLE) training $(PYTHON) benchmarks/gpu.py Muon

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
