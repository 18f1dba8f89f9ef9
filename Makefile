# Every target sets up what it needs in $(VENV). PINS adds requirements, such as PINS=torch==2.13.0.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO := build/demo-int4
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-rest test-full test-vllm test-llama-cpp test-docs lint

demo: $(VENV)/demo.stamp
	rm -rf $(DEMO)
	$(BIN)/weightpress compress $(MODEL) $(DEMO) --format int4
	$(BIN)/weightpress verify $(MODEL) $(DEMO) > $(DEMO).errors.txt
	$(BIN)/weightpress generate $(DEMO) "What is the capital of France?" --max-new-tokens 24

test: $(VENV)/dev.stamp
	$(PYTEST) --part quick

test-rest: $(VENV)/dev.stamp
	$(PYTEST) --part rest

test-full: $(VENV)/dev.stamp
	$(PYTEST) --full

test-vllm: $(VENV)-vllm/vllm.stamp
	$(VENV)-vllm/bin/pytest -q --noconftest tests/engines/vllm/test_serving.py

# Needs llama.cpp's programs on the PATH, as conda-forge's package has them.
test-llama-cpp: $(VENV)/dev.stamp
	$(PYTEST) tests/gguf/llama_cpp.py

test-docs: $(VENV)/dev.stamp
	$(PYTEST) --full tests/test_docs.py

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)-vllm/vllm.stamp: pyproject.toml tests/engines/vllm/install.py
	$(PYTHON) -m venv $(VENV)-vllm
	$(VENV)-vllm/bin/python tests/engines/vllm/install.py
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[transformers]' $(PINS)
	touch $@

$(VENV)/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]' $(PINS)
	touch $@ $(VENV)/demo.stamp
