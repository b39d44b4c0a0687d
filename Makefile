PYTHON ?= python3
SOURCES := pyproject.toml setup.py $(wildcard kernels/c/*)
QUICK_TESTS := $(addprefix tests/,analysis checkpoints formats golden kernels patches test_disk.py test_layers.py \
	streams/test_operators.py loco/test_rounds.py torch/test_sources.py torch/test_subscribed_models.py)
CUDA_TESTS := $(shell grep -rl --include='test_*.py' 'no CUDA device' tests)

.PHONY: demo test test-quick test-gpu test-floors test-engines test-plugins benchmark

demo: .venv-demo/ready
	PATH="$(CURDIR)/.venv-demo/bin:$$PATH" sh examples/demo.sh

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -n auto --maxprocesses 4 --dist worksteal

# Of the quicker tests, those that need no server, no download and no second process.
test-quick: .venv/ready
	.venv/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal --quick $(QUICK_TESTS)

# With the machine's own torch, Triton and pytest, and pulse's dependencies. It installs and downloads nothing.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "there is no CUDA device"'
	$(PYTHON) setup.py -q build_ext --inplace
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q -k 'cuda and not cpu' $(CUDA_TESTS)
	$(PYTHON) -m benchmarks gpu

# The lowest versions that pyproject.toml allows. torch only makes the tests' files, so it stays at its pin.
test-floors: .venv-floors/ready
	.venv-floors/bin/pytest tests/stores tests/streams tests/commands

# Against real inference servers and trainers, which get an environment of their own.
test-engines: .venv/ready .venv-engines/ready .tools/llama/bin/llama-server
	.venv/bin/pytest tests/real_engines tests/real_trainers

# Of those, one short test for each plug-in.
test-plugins: .venv/ready .venv-engines/ready
	.venv/bin/pytest -m plugin tests/real_engines tests/real_trainers

benchmark: .venv/ready .venv-engines/ready .tools/llama/bin/llama-server
	.venv/bin/pip install -q -c constraints.txt zipnn
	PATH="$(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$$PATH" .venv/bin/python -m benchmarks

.venv-demo/ready: $(SOURCES)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	touch $@

.venv-floors/ready: $(SOURCES)
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install -q uv
	.venv-floors/bin/uv pip install -q --python .venv-floors --resolution lowest-direct -e '.[s3,gcs,ssh,hub,metrics,plot]'
	.venv-floors/bin/uv pip install -q --python .venv-floors pytest hypothesis gcp-storage-emulator
	.venv-floors/bin/pip install -q $$(grep '^torch==' constraints.txt)
	touch $@

.venv-engines/ready: tests/real_engines/install.sh
	PYTHON=$(PYTHON) sh tests/real_engines/install.sh .venv-engines
	touch $@

.tools/llama/bin/llama-server:
	micromamba create -qy -p "$(CURDIR)/.tools/llama" -c conda-forge 'llama.cpp=*=cpu*'

.venv/ready: $(SOURCES) constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q $$(grep '^torch==' constraints.txt)
	.venv/bin/pip install -q -c constraints.txt -r requirements-dev.txt
	touch $@
