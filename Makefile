# Every target sets up what it needs in .venv, and changes nothing outside the checkout.
#
#   make demo [DATA=ml-latest-small]   trains a ranking model
#   make test [ARGS="-k pooling"]      runs the tests on every back end that this machine has
#   make lint                          checks style and types
#   make peers                         adds FBGEMM and TorchRec, for their tests and benchmarks

PYTHON ?= python3
# Installed only if $(PYTHON) has no torch. The peers' release goes with this one.
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
BUILD := $(BIN)/python -m pip install --verbose --no-build-isolation --no-deps --editable .
listed = $(shell sed -n 's/^$(1) = \[\(.*\)\]$$/\1/p' pyproject.toml | tr -d ,)

.PHONY: demo test lint build peers tools clean

demo: .venv/has-torch
	$(BUILD)
	$(BIN)/python examples/movielens.py $(DATA)

build: .venv/has-torch
	DENSE_EMB_BUILD=$${DENSE_EMB_BUILD:-auto},sim $(BUILD)

test: build tools
	$(BIN)/python -m pytest -n 2 $(ARGS)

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
	$(INSTALL) $(call listed,test) $(call listed,benchmark)
	touch $@

.venv/has-linters: .venv/has-torch
	$(INSTALL) $(call listed,lint)
	touch $@

# Without their dependencies, since TorchRec asks for the CUDA build of FBGEMM.
.venv/has-peers: .venv/has-torch
	$(INSTALL) --no-deps "fbgemm-gpu-cpu==1.8.*" "torchrec==1.8.*"
	$(INSTALL) --no-warn-conflicts torchmetrics tqdm pyre-extensions iopath tensordict click
	touch $@
