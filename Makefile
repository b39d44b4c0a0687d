PYTHON ?= python3
SOURCES := pyproject.toml setup.py $(wildcard kernels/c/*)

.PHONY: demo test benchmark

demo: .venv-demo/ready
	PATH="$(CURDIR)/.venv-demo/bin:$$PATH" sh examples/demo.sh

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -n auto --maxprocesses 4 --dist worksteal

benchmark: .venv/ready
	.venv/bin/pip install -q -c constraints.txt zipnn
	PATH="$(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$$PATH" .venv/bin/python -m benchmarks

.venv-demo/ready: $(SOURCES)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	touch $@

.venv/ready: $(SOURCES) constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q $$(grep '^torch==' constraints.txt)
	.venv/bin/pip install -q -c constraints.txt -r requirements-dev.txt
	touch $@
