PYTHON ?= python3
SEEDS ?= 20000

.PHONY: demo test lint bench soak package

demo: .venv-demo/ready
	.venv-demo/bin/python examples/warehouse.py

test: .venv/ready
	.venv/bin/pytest -n 2 --dist worksteal

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# SUITES=all runs every suite; the default is the side-by-side one.
bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(SUITES)

soak: .venv/ready
	.venv/bin/python -m tests.simulation 0 $(SEEDS)
	.venv/bin/python -m tests.processes.soak 600

package: .venv/ready
	.venv/bin/python -m tests.packaging $(PYTHON)

.venv/ready: INSTALL = -e ".[dev]"
.venv-demo/ready: INSTALL = -e .
.venv-bench/ready: INSTALL = -e ".[postgres]" -r benchmarks/requirements.txt
.venv-bench/ready: benchmarks/requirements.txt

.venv/ready .venv-demo/ready .venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(INSTALL)
	touch $@
