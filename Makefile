PYTHON ?= python3
BIN := .venv/bin
# Bytecode is written as it is needed; compiling all of it would double the time to install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu lint docs site bench

demo: .venv/.installed
	$(BIN)/dali-mm demo

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m "not slow"

test-slow: .venv/.installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadgroup -m slow

# Fails without a GPU, where the tests would only skip.
test-gpu: .venv/.installed
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/dali-mm doctor
	$(BIN)/python -m pytest -m gpu

docs: .venv/.installed
	$(BIN)/python docs/generate.py

site: .venv/.installed
	$(BIN)/mkdocs build

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	$(BIN)/python -m benchmarks.throughput --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/python -m benchmarks.training_step --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/python -m benchmarks.processes --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/python -m benchmarks.collator --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/python -m benchmarks.spatial --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/python -m benchmarks.scene_forms
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.reliability
	$(BIN)/python -m benchmarks.packers
	$(BIN)/python -m benchmarks.balance

# One install for every target, so that torch and torchvision are resolved together.
.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --no-compile --editable '.[dev]'
	touch $@
