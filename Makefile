# Every target sets up what it needs in .venv, and changes nothing outside the checkout.
#
#   make demo [DATA=ml-latest-small]   trains a ranking model
#   make test [ARGS="-k pooling"]      runs the tests on every back end that this machine has
#   make test-large                    runs those that need gigabytes, which `make test` leaves out
#   make lint                          checks style and types
#   make peers                         adds FBGEMM and TorchRec, for their tests and benchmarks

PYTHON ?= python3
# Installed only if $(PYTHON) has no torch. The peers' release goes with this one.
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
BUILD := $(BIN)/python -m pip install --verbose --no-build-isolation --no-deps --editable .
# Some of the tests' packages ask for torch. With this beside them, pip may not replace it.
SAME_TORCH = "torch==$$($(BIN)/python -c "from importlib import metadata; print(metadata.version('torch'))")"
listed = $(shell sed -n 's/^$(1) = \[\(.*\)\]$$/\1/p' pyproject.toml | tr -d ,)

.PHONY: demo test test-large lint build peers tools clean

demo: .venv/has-torch
	$(BUILD)
	$(BIN)/python examples/movielens.py $(DATA)

build: .venv/has-torch
	DENSE_EMB_BUILD=$${DENSE_EMB_BUILD:-auto},sim $(BUILD)

# Each worker takes one long stretch of the tests, so few imports and compiles are done twice.
test: build tools
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not large" $(ARGS)

test-large: build tools
	$(BIN)/python -m pytest -n 2 -m large $(ARGS)

lint: tools .venv/has-linters
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	find csrc tests .ci python examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

tools: .venv/has-tools
peers: .venv/has-peers

clean:
	rm -rf .venv build dist python/*.egg-info python/dense_emb/*.so python/dense_emb/build_facts.json

# A torch that $(PYTHON) already has is borrowed, through a .pth file, and never replaced.
.venv/has-torch: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PYTHON) -c "import importlib.util as u, pathlib; spec = u.find_spec('torch'); \
	  print(pathlib.Path(spec.origin).parents[1] if spec else '')" \
	  > "$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/torch.pth"
	$(BIN)/python -m pip show --quiet torch 2> /dev/null || $(INSTALL) "$(TORCH)"
	$(INSTALL) $(call listed,requires) numpy
	touch $@

.venv/has-tools: .venv/has-torch
	$(INSTALL) $(SAME_TORCH) $(call listed,test) $(call listed,benchmark)
	touch $@

.venv/has-linters: .venv/has-torch
	$(INSTALL) $(call listed,lint)
	touch $@

# Without their dependencies, since TorchRec asks for the CUDA build of FBGEMM.
.venv/has-peers: .venv/has-torch
	$(INSTALL) --no-deps "fbgemm-gpu-cpu==1.8.*" "torchrec==1.8.*"
	$(INSTALL) --no-warn-conflicts $(SAME_TORCH) torchmetrics tqdm pyre-extensions iopath tensordict click
	touch $@
