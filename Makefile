# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PYTHON310 ?= python3.10
SLOW_TRAINERS = foundry or deepspeed or trl or hf_fsdp
ON_ALL_CORES = --numprocesses auto --maxprocesses 8 --dist loadfile

# Without bytecode, which uv does not install, each new process would spend half a minute on its imports.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-sweeps test-composer test-triton test-foundry test-deepspeed test-oldest test-newest
.PHONY: test-device test-torchtitan test-torchtitan-0.4 lint docs test-install benchmark benchmark-muon gpu-check

demo: .venv-demo/ready $(if $(MODEL),.venv-demo/ready-hf)
	.venv-demo/bin/python -m examples.demo $(if $(MODEL),--model $(MODEL)) $(if $(CONFIG),--config $(CONFIG))

test test-sweeps test-composer test-triton test-foundry test-deepspeed test-device: export OMP_NUM_THREADS := 1

test: .venv/ready
	.venv/bin/python -m pytest $(ON_ALL_CORES) -m "not (sweep or composer or $(SLOW_TRAINERS))" $(ARGS)

test-sweeps: .venv/ready
	.venv/bin/python -m pytest $(ON_ALL_CORES) -m "sweep and not composer" $(ARGS)

test-composer: .venv-composer/ready
	.venv-composer/bin/python -m pytest $(ON_ALL_CORES) -m "(composer or versions) and not ($(SLOW_TRAINERS))" $(ARGS)

# The interpreter has to be chosen before Triton is imported. A few tests take most of the time, so files are split.
test-triton: .venv-composer/ready
	TRITON_INTERPRET=1 .venv-composer/bin/python -m pytest $(ON_ALL_CORES) --dist worksteal \
		-m "not gpu" -k "(fused and not reference-) or fused_and_reference" \
		$(addprefix tests/optim/,test_formulas.py test_rounding.py test_int8.py kernels/test_fused.py) $(ARGS)

# This environment has the oldest transformers, so that adapter's tests run here too.
test-foundry: .venv-foundry/ready
	.venv-foundry/bin/python -m pytest -m "not hf_fsdp" \
		$(addprefix tests/integrations/test_,foundry.py transformers.py transformers_recipe.py trl.py) \
		$(addprefix tests/integrations/test_,training_arguments.py trainer_subclasses.py) $(ARGS)

test-deepspeed: .venv-deepspeed/ready
	.venv-deepspeed/bin/python -m pytest -m "deepspeed or trl or hf_fsdp" \
		$(addprefix tests/integrations/test_,deepspeed.py trl.py transformers.py accelerate.py) $(ARGS)

test-device: .venv-cuda/ready
	.venv-cuda/bin/python -c "import tests.device.backend"
	.venv-cuda/bin/python -m pytest $(ON_ALL_CORES) --dist worksteal tests/device $(ARGS)

# tests/conftest.py keeps these files from the other targets. 0.4 downloads a CUDA build of torch, so CI leaves it out.
TORCHTITAN_TESTS = $(wildcard tests/*/test_torchtitan*.py)
test-torchtitan test-torchtitan-0.4: export OMP_NUM_THREADS := 1

test-torchtitan: .venv-cuda/ready
	.venv-cuda/bin/python -m pytest $(TORCHTITAN_TESTS) tests/integrations/test_other_trainers.py $(ARGS)

test-torchtitan-0.4: .venv-torchtitan-0.4/ready
	.venv-torchtitan-0.4/bin/python -m pytest $(TORCHTITAN_TESTS) $(ARGS)

# The two ends of the ranges in setup.py. Each downloads a CUDA build of torch, so CI leaves them out.
test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -m "not (composer or $(SLOW_TRAINERS))" $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

docs: .venv-docs/ready
	.venv-docs/bin/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs --doctree-dir build/doctrees . build/docs

test-install: .venv/ready
	bash .ci/install .venv/bin/python

# DeepSpeed looks for its ninja on the path.
benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python -m benchmarks.planning
	PATH="$(CURDIR)/.venv-benchmark/bin:$$PATH" .venv-benchmark/bin/python -m benchmarks.step $(ARGS)
	.venv-benchmark/bin/python -m benchmarks.backward

# A rented machine has its own CUDA build of torch, so this target alone makes no environment.
gpu-check:
	bash .ci/gpu-check $(PYTHON) $(or $(FIGURES),gpu-check.txt)

# timm needs a torchvision that fits its torch, which the newest has.
benchmark-muon: .venv-newest/ready
	.venv-newest/bin/python -m benchmarks.muon
	.venv-newest/bin/python -m benchmarks.muon_loss

# uv installs many times as fast as pip. Where torch is pinned, pip installs it, so that pip's settings pick the build.
VENV = $(PYTHON) -m venv $(@D) && $(@D)/bin/pip install -q --no-compile uv
INSTALL = $(@D)/bin/uv pip install -q -p $(@D)
TORCH = torch==2.13.0

.venv/ready: setup.py requirements/common.txt requirements/dev.txt
	$(VENV) $(TORCH)
	$(INSTALL) -r requirements/dev.txt -e .
	touch $@

# llm-foundry is only an oracle for tests, which load its few optimizer modules by path.
.venv-composer/ready: setup.py requirements/common.txt requirements/composer.txt
	$(VENV)
	$(INSTALL) -r requirements/composer.txt -e .
	$(INSTALL) --no-deps llm-foundry==0.22.0
	touch $@

# The extras show that ours install beside llm-foundry's requirements.
.venv-foundry/ready: setup.py requirements/foundry.txt
	$(VENV)
	$(INSTALL) -r requirements/foundry.txt -e ".[composer,hf,lightning]"
	touch $@

.venv-deepspeed/ready: setup.py requirements/deepspeed.txt
	$(VENV) $(TORCH)
	DS_ACCELERATOR=cpu $(INSTALL) -r requirements/deepspeed.txt -e .
	touch $@

.venv-benchmark/ready: setup.py requirements/benchmark.txt
	$(VENV) $(TORCH)
	DS_ACCELERATOR=cpu $(INSTALL) -r requirements/benchmark.txt -e ".[hf]"
	touch $@

# On several ranks, torchtitan 0.3 needs torch 2.14.
# A CUDA build of torch is large, so the second device and torchtitan 0.3 share one.
.venv-cuda/ready: setup.py $(addprefix requirements/,device.txt torchtitan.txt torchtitan-0.3.txt)
	$(VENV) torch==2.14.1 torchvision==0.29.1
	$(INSTALL) -r requirements/device.txt -r requirements/torchtitan-0.3.txt -e ".[torchtitan]"
	touch $@

.venv-torchtitan-0.4/ready: setup.py requirements/torchtitan.txt requirements/torchtitan-0.4.txt
	$(VENV)
	$(INSTALL) -r requirements/torchtitan-0.4.txt -e ".[torchtitan]"
	touch $@

.venv-oldest/ready: override PYTHON = $(PYTHON310)
.venv-oldest/ready: setup.py requirements/oldest.txt
	$(VENV)
	$(INSTALL) -r requirements/oldest.txt -e .
	touch $@

.venv-newest/ready: setup.py requirements/common.txt
	$(VENV)
	$(INSTALL) -r requirements/common.txt timm torchao megatron-core mmengine-lite optuna "sentence-transformers[train]" -e .
	touch $@

.venv-docs/ready: setup.py requirements/docs.txt
	$(VENV) $(TORCH)
	$(INSTALL) -r requirements/docs.txt -e .
	touch $@

.venv-demo/ready: setup.py
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q $(TORCH) -e .
	touch $@

.venv-demo/ready-hf: .venv-demo/ready
	.venv-demo/bin/pip install -q -e ".[hf]"
	touch $@
