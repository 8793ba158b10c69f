# Every target first builds what it needs in .conda/, with micromamba, mamba or conda.
PREFIX := $(CURDIR)/.conda
CONDA := $(firstword $(shell command -v micromamba; command -v mamba; command -v conda; true) $(MAMBA_EXE) $(CONDA_EXE))
RUN := PATH="$(PREFIX)/bin:$$PATH"
# In the default mode, a script beside a clone named aerodet/ would import that folder as the package.
INSTALL := pip install -q --config-settings editable_mode=compat -e
# The cards' compute capabilities. `make env GPUS=` takes the CPU builds whatever there is.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]')
# CUDA 13 has dropped cards under 7.5, such as the P100 and V100.
CUDA := $(if $(filter 5.% 6.% 7.0,$(GPUS)),CONDA_OVERRIDE_CUDA=12.9)

.PHONY: demo gpu-check test lint wheel env

demo: env
	$(RUN) aerodet demo --out output/demo --overwrite

test: .conda/.dev
	$(RUN) OMP_NUM_THREADS=1 pytest --numprocesses logical --maxprocesses 4 --dist loadfile

gpu-check: .conda/.dev
	$(RUN) python tools/gpu_check.py

lint: .conda/.dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

# Builds dist/*.whl, and uses it outside the checkout, with PyTorch and without.
wheel: .conda/.dev
	rm -rf build dist
	$(RUN) python -m pip wheel -q --no-deps --wheel-dir dist .
	$(RUN) .ci/try-install dist/*.whl

env: .conda/.aerodet

.conda/.packages: environment.yml
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first."; exit 1; }
	@echo "Taking the $(if $(GPUS),CUDA builds. For the CPU builds add GPUS= to the command,CPU builds)."
	rm -rf "$(PREFIX)"
	@mkdir -p build
	sed '$(if $(GPUS),s/^  # gpu: /  /)' environment.yml > build/environment.yml
	$(CUDA) CONDA_CHANNEL_PRIORITY=strict CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env create -q -p "$(PREFIX)" -f build/environment.yml
	@touch $@

.conda/.aerodet: .conda/.packages pyproject.toml
	$(RUN) python -m $(INSTALL) ".[train]"
	@touch $@

.conda/.dev: .conda/.aerodet
	$(RUN) python -m $(INSTALL) ".[dev]"
	@touch $@
