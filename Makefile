PYTHON ?= python3
PLUGINS := $(wildcard plugins/*)
EDITABLE := -e . $(addprefix -e ,$(PLUGINS))
PROJECTS := pyproject.toml hatch_build.py $(addsuffix /pyproject.toml,$(PLUGINS))
PYTEST := -m pytest -n 2 --dist loadfile
CPU_TORCH := torch==2.13.0

.PHONY: run test test-cpu-torch lint bench dist

# Install, report, then build, check and time the ops.
run: .venv/.opdock
	.venv/bin/opdock report
	.venv/bin/opdock bench

test: .venv/.dev
	.venv/bin/python $(PYTEST)

# The parts that touch torch, on an older release.
test-cpu-torch: .venv-cpu/.opdock
	.venv-cpu/bin/python $(PYTEST) -m "not slow" tests/accelerator tests/host tests/ops tests/optim

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# Installed as users get it, with bytecode, so that start-up times are theirs.
bench: .venv-cpu/.opdock
	.venv-cpu/bin/pip install --no-build-isolation -r requirements/bench.txt
	.venv-cpu/bin/python -m compileall -q core plugins
	.venv-cpu/bin/python benchmarks/adam.py

dist: .venv/.dev
	rm -rf dist
	for project in . $(PLUGINS); do \
		OPDOCK_RELEASE=1 .venv/bin/python -m build --no-isolation --outdir dist $$project || exit; \
	done

.venv/.opdock: $(PROJECTS)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install $(EDITABLE) numpy
	touch $@

.venv/.dev: .venv/.opdock requirements/dev.txt requirements/remote.txt
	.venv/bin/pip install -r requirements/dev.txt
	touch $@

.venv-cpu/.opdock: $(PROJECTS)
	$(PYTHON) -m venv .venv-cpu
	.venv-cpu/bin/pip install $(CPU_TORCH) $(EDITABLE) numpy pytest pytest-xdist wheel
	touch $@
