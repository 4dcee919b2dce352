PYTHON ?= python3
PLUGINS := $(wildcard plugins/*)
EDITABLE := -e . $(addprefix -e ,$(PLUGINS))
PROJECTS := pyproject.toml hatch_build.py $(addsuffix /pyproject.toml,$(PLUGINS))
# One worker more than the cores, since many tests wait for a deadline.
WORKERS ?= 3
PYTEST := -m pytest -n $(WORKERS) --dist loadfile
# The runs of `make test` share their builds here. It empties the folder first.
BUILDS := $(CURDIR)/.tools/test-builds
# Tests start many programs, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
# Or an idle thread of torch's would spin on the core that another worker needs.
test test-sim test-cpu-torch test-deepspeed test-models: export OMP_WAIT_POLICY = PASSIVE
SIM_KERNELS := tests/optim/test_devices.py tests/gpu/test_trials.py tests/ops/test_first_use.py \
	tests/ops/test_launch.py tests/kit
ON_SIM := tests/sim tests/accelerator/test_runtime.py tests/optim tests/blocks tests/quantize tests/io \
	tests/flops tests/ops/test_ops.py tests/ops/test_launch.py tests/ops/test_repeated_calls.py \
	tests/ops/test_first_use.py tests/gpu/test_trials.py tests/kit tests/attention \
	tests/optimize/test_families.py tests/optimize/test_logits.py tests/optimize/test_generation.py \
	tests/decode tests/weights/test_with_others.py
CPU_TORCH := torch==2.13.0
# For `make dist`: the platform wheels to build, and their ops if not all.
PLATFORM ?= all
OPS ?=

.PHONY: run test test-sim test-cpu-torch test-deepspeed test-models test-peers test-qemu \
	test-windows test-arm test-gpu soak hiprtc hip-clang rivals lint bench dist

# Install, then show what this machine has and what opdock gains on it.
run: .venv/.opdock
	.venv/bin/opdock overview

test: .venv/.dev $(if $(shell command -v micromamba),hiprtc hip-clang)
	rm -rf "$(BUILDS)"
	.venv/bin/python $(PYTEST) --builds="$(BUILDS)"
	$(MAKE) test-sim

# The suites that touch tensors, on the simulated GPU. Then its kernels, on a card unlike NVIDIA's.
test-sim: .venv/.dev
	.venv/bin/python $(PYTEST) --builds="$(BUILDS)" --device sim -m "sim or not slow" $(ON_SIM)
	.venv/bin/python $(PYTEST) --builds="$(BUILDS)" --device sim --sim "warp=64 without=fp64" \
		-m sim $(SIM_KERNELS)

# The parts that touch torch, on an older release.
test-cpu-torch: .venv-cpu/.opdock
	.venv-cpu/bin/python $(PYTEST) -m "not slow" tests/accelerator tests/ops tests/optim tests/stored
	.venv-cpu/bin/python $(PYTEST) --device sim tests/sim/test_device.py

test-deepspeed: .venv-cpu/.opdock
	.venv-cpu/bin/python $(PYTEST) tests/deepspeed_lane

# The example, with a pretrained model from the Hugging Face Hub.
test-models: .venv/.dev
	.venv/bin/python -m pytest -m models tests/test_examples.py

# Models that bitsandbytes and torchao have quantized, and export to ONNX.
test-peers: .venv/.dev .tools/peers/.ready
	PYTHONPATH=$(CURDIR)/.tools/peers .venv/bin/python -m pytest -m peers tests/flops tests/blocks

# Kernels and bundles on emulated processors: Arm, and an x86-64 without AVX2.
test-qemu: .venv/.dev
	.venv/bin/python $(PYTEST) -m qemu

# End to end from the wheels, in another system's Python and torch: under Wine, and under qemu.
test-windows: SYSTEM := windows-x86_64
test-windows: SUBDIR := win-64
test-windows: TRIPLE := x86_64-pc-windows-msvc
test-windows: LEVEL := avx2
test-windows: SITE := Lib/site-packages
test-windows: .tools/windows-x86_64/.ready .tools/windows-x86_64/stand_in/nvcuda.dll
test-arm: SYSTEM := linux-aarch64
test-arm: SUBDIR := linux-aarch64
test-arm: TRIPLE := aarch64-manylinux_2_28
test-arm: LEVEL := neon
test-arm: SITE = lib/python$(VERSION)/site-packages
test-arm: .tools/linux-aarch64/.ready
# The same release of Python as ours, which can then write its bytecode at native speed.
VERSION = $(shell .venv/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())')
THERE = .tools/$(SYSTEM)
INSTALL_THERE = .venv/bin/uv pip install --quiet --python .venv/bin/python --target $(THERE)/$(SITE) \
	--python-platform $(TRIPLE) --only-binary :all:

test-windows test-arm: .venv/.dev
	rm -rf $(THERE)/wheels
	for project in . plugins/cpu plugins/cuda; do \
		OPDOCK_RELEASE=1 .venv/bin/python -m build --quiet --no-isolation --wheel \
			--outdir $(THERE)/wheels $$project || exit; \
	done
	.venv/bin/opdock build adam rms_norm --platform $(SYSTEM) --arch $(LEVEL) \
		--into $(THERE)/wheels/opdock_cpu-*-any.whl
	rm $(THERE)/wheels/opdock_cpu-*-any.whl
	$(INSTALL_THERE) $(THERE)/wheels/*.whl
	.venv/bin/python -m compileall -q $(THERE)/$(SITE)/opdock*/
	cp tests/other_systems/launchers/$(SYSTEM) $(THERE)/bin/python-emulated
	env -u PYTHONPATH $(CURDIR)/$(THERE)/bin/python-emulated -m pytest -p no:cacheprovider tests/other_systems

.tools/windows-x86_64/.ready .tools/linux-aarch64/.ready: requirements/other-systems.txt | .venv/.dev
	rm -rf $(THERE)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(THERE) --channel conda-forge \
		--platform $(SUBDIR) python=$(VERSION)
	$(INSTALL_THERE) --compile-bytecode -r $<
	touch $@

.tools/windows-x86_64/stand_in/nvcuda.dll: $(addprefix tests/gpu/stand_ins/,cuda.cpp machine.h) \
		$(wildcard tests/other_systems/unix_headers/*) .tools/windows-x86_64/.ready
	mkdir -p $(@D)
	x86_64-w64-mingw32-g++-win32 -std=c++17 -shared -static -o $@ $< \
		-Itests/other_systems/unix_headers -Iplugins/sim/opdock_sim/emulator \
		-I $$(dirname .venv/lib/*/site-packages/nvidia/*/include/cuda.h)

soak: .venv/.dev hiprtc
	.venv/bin/python tests/soak/kills.py
	unshare --map-root-user --mount .venv/bin/python tests/soak/everything.py
	.venv/bin/python tests/soak/models.py
	FUZZ_EXAMPLES=20000 .venv/bin/python $(PYTEST) tests/test_parsers.py
	.venv/bin/python -m pytest -m soak tests/test_manual.py

# On real hardware, with the torch and pytest that $(PYTHON) has. It installs nothing.
test-gpu: export PYTHONPATH = $(shell $(PYTHON) tests/support/from_checkout.py)
test-gpu: export OPDOCK_REQUIRE_NATIVE = 1
test-gpu:
	$(PYTHON) tests/gpu/run_on_hardware.py

# AMD's real runtime compiler, for testing with no GPU.
hiprtc: .tools/hip/.ready
.tools/hip/.ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/hip --channel conda-forge \
		hip-runtime-amd=6.3.3 llvm-tools=22
	touch $@

# A clang that can build HIP host code, for extensions. hiprtc does not work in this prefix.
hip-clang: .tools/hip-clang/.ready
.tools/hip-clang/.ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/hip-clang --channel conda-forge \
		hip-runtime-amd=6.1.0 rocm-device-libs=6.4.3 clangxx=19 clang-tools=19 lld=19
	touch $@

# Rivals for the benchmarks.
rivals: .tools/llama/.ready .tools/peers/.ready
.tools/peers/.ready: requirements/peers.txt | .venv/.dev
	rm -rf $(@D)
	.venv/bin/pip install --no-deps --target $(@D) -r $<
	touch $@
.tools/llama/.ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/llama --channel conda-forge \
		"llama.cpp=9222=cpu*"
	touch $@

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-logo
	.venv/bin/mypy

bench: .venv-cpu/.opdock .venv/.dev hiprtc rivals
	CUDA_HOME=$$(echo $(CURDIR)/.venv/lib/*/site-packages/nvidia/cu[0-9]*) ROCM_PATH=$(CURDIR)/.tools/hip \
		.venv-cpu/bin/python benchmarks/adam.py
	for name in calls optimizers blocks attention quantize tensor_io extensions deepspeed_start; do \
		.venv-cpu/bin/python benchmarks/$$name.py || exit; \
	done
	.venv/bin/python benchmarks/flops.py
	.venv/bin/python benchmarks/models.py
	.venv/bin/python benchmarks/peers.py
	.venv/bin/python benchmarks/weights.py
	PYTHONPATH=.tools/peers .venv/bin/python benchmarks/generate.py
	PYTHONPATH=.tools/peers .venv/bin/python benchmarks/state_bits.py
	.venv/bin/python benchmarks/prebuilt.py
	.venv/bin/python benchmarks/sim.py

dist:
	$(PYTHON) -m venv .venv-dist
	.venv-dist/bin/pip install build hatchling importlib-metadata ninja pluggy "ziglang>=0.17,<0.18"
	rm -rf dist
	for project in . $(PLUGINS); do \
		OPDOCK_RELEASE=1 .venv-dist/bin/python -m build --no-isolation --outdir dist $$project || exit; \
	done
	.venv-dist/bin/pip install --no-deps --force-reinstall dist/opdock-*.whl dist/opdock_cpu-*-any.whl
	.venv-dist/bin/opdock build $(OPS) --platform $(PLATFORM) --into dist/opdock_cpu-*-any.whl

.venv/.opdock: $(PROJECTS)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install $(EDITABLE) numpy
	touch $@

.venv/.dev: .venv/.opdock $(addprefix requirements/,dev.txt gpu-tools.txt remote.txt)
	.venv/bin/pip install -r requirements/dev.txt
	touch $@

.venv-cpu/.opdock: $(PROJECTS) requirements/deepspeed.txt
	$(PYTHON) -m venv .venv-cpu
	.venv-cpu/bin/pip install $(CPU_TORCH) $(EDITABLE) numpy pytest pytest-xdist wheel
	.venv-cpu/bin/pip install --no-build-isolation -r requirements/deepspeed.txt
	touch $@
