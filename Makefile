# Every target does its own set-up, given Python. The environment is .venv, or VENV=path.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# CuPy comes where there is an NVIDIA driver: CUDA 13 needs version 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
COMMA := ,
CUDA := $(if $(DRIVER),$(COMMA)$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

.PHONY: report test lab bench clean

report: $(VENV)/has-notebooks  ## run the notebooks, and write reports/index.html
	$(BIN)/workbench report notebooks -o reports

test: $(VENV)/has-dev $(VENV)/has-judge
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	LLAMA_CPP_BIN=$${LLAMA_CPP_BIN:-$(abspath $(VENV))/programs/bin} $(BIN)/python -m pytest -n 2 --dist worksteal
	PYTHONSTARTUP=$(CURDIR)/tests/nbval_startup.py $(BIN)/python -m pytest --nbval --nbval-current-env notebooks

lab: $(VENV)/has-lab
	$(BIN)/jupyter lab notebooks

bench: $(VENV)/has-dev $(VENV)/has-native-peer  ## us beside llama.cpp
	PYTHONPATH=$(VENV)/native $(BIN)/python benchmarks/against_llama_cpp.py

clean:
	rm -rf $(VENV) reports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[$*$(CUDA)]'
	touch $@

# llama.cpp judges our results. Its programs come from conda-forge where micromamba is at hand; else their tests skip.
$(VENV)/has-judge: | $(VENV)/has-dev
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O1" $(INSTALL) -e '.[peer]'
	if command -v micromamba; then micromamba create -qy -p $(abspath $(VENV))/programs -c conda-forge 'llama.cpp=*=cpu*'; fi
	touch $@

# For timing, it is compiled for this very CPU. On one with AMX, GCC 12 drops the stores that configure the tiles.
$(VENV)/has-native-peer: | $(VENV)/has-dev
	CMAKE_ARGS=-DLLAVA_BUILD=OFF CXXFLAGS="$$(grep -qs amx_tile /proc/cpuinfo && echo -fno-tree-dse -fno-dse)" \
		$(INSTALL) --no-cache-dir --no-deps --no-binary llama-cpp-python --target $(VENV)/native llama-cpp-python diskcache
	touch $@
