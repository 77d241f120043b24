# A thin front to CMake and Ninja. `make help` prints the lines that start with ##.

##Commands
##  make               Build build/updraft and build/libupdraft.so
##  make run           Install what building needs, build, download MODEL and serve it on PORT
##  make install       Build, and install under PREFIX and DESTDIR
##  make wheel         Make an sdist, and a wheel that holds its libraries, in build/dist
##  make deb           Make Debian packages in build/dist
##  make test          Install what the tests need, build, and run them
##  make test-install  Install in each of those ways and with pip, and use the result
##  make test-clients  Run SGLang's benchmark, frontend and router against the server
##  make test-torch    Run updraft.ops on PyTorch's tensors, and as the kernel of SGLang's operator
##  make test-lm-eval  Score SmolLM2 with lm-evaluation-harness, and compare with transformers' scores
##  make test-arm      Cross-build for aarch64 in build/arm, and run the Ascend tests under qemu
##  make cuda          Build with the CUDA module, fetching a toolkit from PyPI if there is no nvcc
##  make test-cuda     Build the CUDA module in build/cuda, and check it on this machine's card
##  make bundle        Gather the program and its libraries in build/bundle, for make test-cuda
##                     on a machine that can install nothing
##  make cann-double   Build the stand-ins for CANN's libraries, in build/cann-double
##  make check-cann-headers
##                     Compare the Ascend back end's prototypes with the headers in CANN_INCLUDE
##  make sanitize      Run the tests under AddressSanitizer and UBSan, in build/sanitize
##  make test-faults   Fail the allocations, reads and writes of many more call stacks than make test does
##  make test-races    Put a server under ThreadSanitizer through mixed traffic, in build/races
##  make soak          Keep a server under mixed traffic for 30 minutes, and check its answers and memory
##  make fuzz          Fuzz each parser with clang's libFuzzer, in build/fuzz
##  make lint          Check formats, include direction, Python types and clang-tidy's findings
##  make format        Format the C, JavaScript and Python files
##  make setup         Only install the missing system packages
##  make clean         Remove build/
##
##Variables
##  MODEL              A folder or a hub id (HuggingFaceTB/SmolLM2-135M-Instruct)
##  PORT               The port to serve on (30000)
##  ARGS               More flags for `updraft serve`, as in ARGS='--served-model-name "my model"',
##                     or for the soak, as in ARGS='--minutes 10 --cores 0.5'
##  PREFIX, DESTDIR    Where `make install` puts the files (/usr/local), and a folder to stage them in
##  FOR                What `make setup` prepares for: build (the default), test, wheel, deb, install-test, fuzz, lint or ci
##  TARGETS, DURATION  What `make fuzz` runs (all targets), and the seconds of processor time for each (60)
##  CANN_INCLUDE       An include folder of CANN, as in CANN_INCLUDE=$ASCEND_HOME_PATH/include
##  TORCH_PYTHON       A Python with PyTorch, NumPy and pytest; without it, `make test-torch` installs one in build/torch
##  CMAKE_FLAGS        More flags for CMake, as in CMAKE_FLAGS=-DUPDRAFT_WERROR=ON

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 30000
FOR ?= build
PREFIX ?= /usr/local
DURATION ?= 60

# These travel through the environment, so that neither make nor a shell interprets them.
override MODEL := $(value MODEL)
override PORT := $(value PORT)
override ARGS := $(value ARGS)
override FOR := $(value FOR)
override CANN_INCLUDE := $(value CANN_INCLUDE)
override TORCH_PYTHON := $(value TORCH_PYTHON)
override PREFIX := $(value PREFIX)
override DESTDIR := $(value DESTDIR)
export MODEL PORT ARGS FOR CANN_INCLUDE TORCH_PYTHON PREFIX DESTDIR

SANITIZERS := address,undefined
VENV := build/venv
PYTHON := $(VENV)/bin/python
CLIENTS_VENV := build/clients-venv
EVALUATION_VENV := build/evaluation-venv
WHEEL_VENV := build/wheel-venv
TORCH_ENV := build/torch
CONDA = $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
TOOLKIT := build/toolkit
FETCHED_CUDA = $(if $(shell PATH="$$PATH:/usr/local/cuda/bin"; command -v nvcc),,$(TOOLKIT)/requirements.txt)
# Each version of clang-format lays code out a little differently.
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-14
C_FILES = $(shell find $(wildcard bench examples include src tests tools) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

# CMake runs every time, so that it finds what was installed since the last.
configure = cmake -G Ninja --log-level=WARNING $(CMAKE_FLAGS) -B

# $(call run_tests,FOLDER,CMAKE FLAGS,VARIABLES FOR THE TESTS THAT LOAD THE LIBRARY)
define run_tests
$(configure) $1 -DUPDRAFT_TESTS=ON $2
cmake --build $1
ctest --test-dir $1 --output-on-failure --no-tests=error --parallel $$(nproc)
UPDRAFT_BUILD=$1 $(PYTHON) -m pytest --numprocesses $$(nproc) --dist loadfile
UPDRAFT_BUILD=$1 $3 $(PYTHON) -m pytest tests/python --numprocesses $$(nproc) --dist loadfile
endef

# ASan's runtime must be in a process from its start, and Python itself leaks at exit.
SANITIZED_PYTHON = LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
                   ASAN_OPTIONS=detect_leaks=0:intercept_tls_get_addr=0

# These tests are of the CPU, and a card would be detected.
test test-clients test-lm-eval test-install test-faults test-races sanitize soak: export CUDA_VISIBLE_DEVICES =

# The commands share build/, and Ninja uses every core by itself.
.NOTPARALLEL:
.PHONY: all run test soak sanitize lint lint-format lint-includes lint-python lint-tidy format clean help
.PHONY: cuda test-cuda bundle install wheel deb test-install setup-wheel setup-deb setup-install-test
.PHONY: test-clients test-torch test-arm cann-double check-cann-headers setup setup-build setup-test setup-lint
.PHONY: fuzz setup-fuzz test-lm-eval test-faults test-races

all:
	@sh tools/setup.sh --check build
	$(configure) build
	cmake --build build --target installed_files bench_experts bench_steps

run: setup-build all
	@exec sh tools/serve.sh build/updraft

# No shell has read PREFIX=~/.local, if it was not bash.
install: all
	@case $$PREFIX in "~/"*) PREFIX=$$HOME/$${PREFIX#??} ;; esac; cmake --install build --prefix "$$PREFIX"

# scikit-build-core hands CMAKE_ARGS to CMake.
wheel test-install: export CMAKE_ARGS += $(CMAKE_FLAGS)

wheel: setup-wheel $(WHEEL_VENV)/requirements.txt
	$(WHEEL_VENV)/bin/python tools/build_wheel.py build/dist

deb: setup-deb all
	cpack --config build/CPackConfig.cmake

test: setup-test $(VENV)/requirements.txt
	$(call run_tests,build)
	@echo "Not run: the checks that need an NVIDIA card; see make test-cuda"

test-install: setup-install-test all $(VENV)/requirements.txt $(WHEEL_VENV)/requirements.txt
	PYTHONPATH=tests/e2e UPDRAFT_BUILD=build $(PYTHON) -m pytest tests/install --numprocesses $$(nproc) --dist loadfile

test-clients: setup-test all $(CLIENTS_VENV)/requirements.txt
	PYTHONPATH=tests/e2e UPDRAFT_BUILD=build $(CLIENTS_VENV)/bin/python -m pytest tests/clients

test-torch: setup-build all $(if $(TORCH_PYTHON),,$(TORCH_ENV)/packages.txt)
	"$${TORCH_PYTHON:-$(TORCH_ENV)/bin/python}" -c 'import torch' # or the tests would skip
	PYTHONPATH=python UPDRAFT_BUILD=build "$${TORCH_PYTHON:-$(TORCH_ENV)/bin/python}" -m pytest --noconftest tests/python/test_ops_torch.py

soak: setup-test all $(VENV)/requirements.txt
	set -f; PYTHONPATH=tests/e2e:tools UPDRAFT_BUILD=build $(PYTHON) tests/soak/soak.py $$ARGS

test-lm-eval: setup-test all $(EVALUATION_VENV)/requirements.txt
	PYTHONPATH=tests/e2e UPDRAFT_BUILD=build $(EVALUATION_VENV)/bin/python -m pytest -rP --show-capture=stdout tests/evaluation

test-arm: setup-test $(VENV)/requirements.txt
	sh tools/build_arm.sh build/arm $(CMAKE_FLAGS)
	UPDRAFT_BUILD=build/arm/emulated $(PYTHON) -m pytest tests/e2e/test_ascend_*.py

cuda: setup-test $(FETCHED_CUDA)
	$(configure) build -DUPDRAFT_CUDA=ON $(if $(FETCHED_CUDA),-DCUDAToolkit_ROOT="$$PWD/$(TOOLKIT)/packages/nvidia/cu13")
	cmake --build build --target updraft cuda_checker

test-cuda:
	@sh tests/cuda/run.sh $(CMAKE_FLAGS)

bundle: setup-build all
	sh tools/bundle.sh build/updraft build/bundle

cann-double: setup-test
	$(configure) build -DUPDRAFT_TESTS=ON
	cmake --build build --target cann_double

check-cann-headers:
	@sh tests/cann_headers/check.sh "$$CANN_INCLUDE"

sanitize: setup-test $(VENV)/requirements.txt
	$(call run_tests,build/sanitize,-DUPDRAFT_SANITIZE=$(SANITIZERS),$(SANITIZED_PYTHON))

test-faults: setup-test $(VENV)/requirements.txt
	$(configure) build -DUPDRAFT_TESTS=ON
	cmake --build build --target updraft fault_injector library_user
	FAULTS=all UPDRAFT_BUILD=build $(PYTHON) -m pytest tests/faults --numprocesses $$(nproc) --dist loadfile

test-races: setup-test $(VENV)/requirements.txt
	$(configure) build/races -DUPDRAFT_SANITIZE=thread -DUPDRAFT_CUDA=OFF -DCMAKE_C_FLAGS_RELWITHDEBINFO='-Og -g1'
	cmake --build build/races --target updraft
	TSAN_OPTIONS=halt_on_error=1 RACE_ROUNDS=100 UPDRAFT_BUILD=build/races $(PYTHON) -m pytest tests/faults/test_races.py

fuzz: setup-fuzz $(VENV)/requirements.txt
	$(configure) build/fuzz -DUPDRAFT_TESTS=ON -DUPDRAFT_FUZZ=ON -DUPDRAFT_SANITIZE=$(SANITIZERS) -DUPDRAFT_CUDA=OFF \
	    -DCMAKE_C_COMPILER=clang -DCMAKE_C_FLAGS_RELWITHDEBINFO='-O1 -gline-tables-only'
	cmake --build build/fuzz --target fuzz
	PYTHONPATH=tools:tests/e2e $(PYTHON) tests/fuzz/run.py build/fuzz $(DURATION) $(TARGETS)

lint: lint-format lint-includes lint-python lint-tidy

lint-format: setup-lint
	@$(CLANG_FORMAT) --dry-run --Werror $(C_FILES) web/*.js

lint-includes: setup-test
	python3 tools/check_includes.py

lint-python: setup-test $(VENV)/requirements.txt
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy --strict $(wildcard bench python recipes tools)

lint-tidy: setup-lint
	$(configure) build -DUPDRAFT_TESTS=ON
	python3 tools/run_tidy.py --program $(CLANG_TIDY) --build build

format: setup-lint $(VENV)/requirements.txt
	@$(CLANG_FORMAT) -i $(C_FILES) web/*.js
	$(PYTHON) -m ruff check --select I --fix --quiet
	$(PYTHON) -m ruff format

setup:
	@sh tools/setup.sh "$$FOR"

setup-build setup-test setup-wheel setup-deb setup-install-test setup-fuzz setup-lint:
	@sh tools/setup.sh $(@:setup-%=%)

# The copy is made last, so an install that was cut short starts again.
define make_venv
python3 -m venv --clear $(@D)
$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $1 --requirement $<
cp $< $@
endef

$(VENV)/requirements.txt: tests/requirements.txt
	$(call make_venv)

$(WHEEL_VENV)/requirements.txt: packaging/requirements.txt
	$(call make_venv)

$(CLIENTS_VENV)/requirements.txt: tests/clients/requirements.txt
	$(call make_venv,--no-deps --no-compile)

$(TORCH_ENV)/packages.txt: tests/python/torch-packages.txt
	$(if $(CONDA),,$(error PyTorch's CPU build needs micromamba, mamba or conda; install one, or set TORCH_PYTHON))
	rm -rf $(@D)
	"$(CONDA)" create --yes --quiet --prefix "$$PWD/$(@D)" --override-channels --channel conda-forge --file $<
	cp $< $@

$(EVALUATION_VENV)/requirements.txt: tests/evaluation/requirements.txt
	$(call make_venv,--no-compile)

# The packages lack the names by which nvcc and CMake look for their libraries.
$(TOOLKIT)/requirements.txt: tools/requirements-cuda.txt
	python3 -m venv --clear $(TOOLKIT)
	$(TOOLKIT)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(TOOLKIT)/packages --requirement $<
	cd $(TOOLKIT)/packages/nvidia/cu13 && ln -s lib lib64 && for name in cudart cublas cublasLt; do ln -s lib$$name.so.13 lib/lib$$name.so; done
	cp $< $@

clean:
	rm -rf build

help:
	@sed -n 's/^##//p' Makefile
