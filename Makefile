# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PYTHON310 ?= python3.10
SLOW_TRAINERS = foundry or deepspeed or trl or hf_fsdp
ON_ALL_CORES = --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-composer test-foundry test-deepspeed test-oldest test-newest lint test-install benchmark benchmark-muon gpu-check

demo: .venv-demo/ready $(if $(MODEL),.venv-demo/ready-hf)
	.venv-demo/bin/python -m examples.demo $(if $(MODEL),--model $(MODEL)) $(if $(CONFIG),--config $(CONFIG))

test: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest $(ON_ALL_CORES) -m "not (composer or $(SLOW_TRAINERS))" $(ARGS)

test-composer: .venv-composer/ready
	OMP_NUM_THREADS=1 .venv-composer/bin/python -m pytest $(ON_ALL_CORES) -m "not ($(SLOW_TRAINERS))" $(ARGS)

# Without bytecode, which uv does not install, each new process would spend half a minute on its imports.
test test-composer test-foundry test-deepspeed test-oldest test-newest: export PYTHONDONTWRITEBYTECODE :=

# This environment has the oldest transformers, so that adapter's tests run here too.
test-foundry: .venv-foundry/ready
	.venv-foundry/bin/python -m pytest -m "not hf_fsdp" \
		$(addprefix tests/integrations/test_,foundry.py transformers.py transformers_recipe.py trl.py) $(ARGS)

test-deepspeed: .venv-deepspeed/ready
	.venv-deepspeed/bin/python -m pytest -m "deepspeed or trl or hf_fsdp" \
		$(addprefix tests/integrations/test_,deepspeed.py trl.py transformers.py accelerate.py) $(ARGS)

# The two ends of the ranges in setup.py. Each downloads a CUDA build of torch, so CI leaves them out.
test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -m "not (composer or $(SLOW_TRAINERS))" $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

test-install: .venv/ready
	bash .ci/install .venv/bin/python

# DeepSpeed looks for its ninja on the path.
benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python -m benchmarks.planning
	PATH="$(CURDIR)/.venv-benchmark/bin:$$PATH" .venv-benchmark/bin/python -m benchmarks.step $(ARGS)

# A rented machine has its own CUDA build of torch, so this target alone makes no environment.
gpu-check:
	bash .ci/gpu-check $(PYTHON) $(or $(FIGURES),gpu-check.txt)

# timm needs a torchvision that fits its torch, which the newest has.
benchmark-muon: .venv-newest/ready
	.venv-newest/bin/python -m benchmarks.muon
	.venv-newest/bin/python -m benchmarks.muon_loss

.venv/ready: setup.py requirements/common.txt requirements/dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -r requirements/dev.txt -e .
	touch $@

# llm-foundry is only an oracle for tests, which load its few optimizer modules by path.
.venv-composer/ready: setup.py requirements/common.txt requirements/composer.txt
	$(PYTHON) -m venv .venv-composer
	.venv-composer/bin/pip install -q -r requirements/composer.txt -e .
	.venv-composer/bin/pip install -q --no-deps llm-foundry==0.22.0
	touch $@

# pip takes many minutes over llm-foundry's requirements. The extras show that ours install beside them.
.venv-foundry/ready: setup.py requirements/foundry.txt
	$(PYTHON) -m venv .venv-foundry
	.venv-foundry/bin/pip install -q uv
	.venv-foundry/bin/uv pip install -q -p .venv-foundry -r requirements/foundry.txt -e ".[composer,hf,lightning]"
	touch $@

.venv-deepspeed/ready: setup.py requirements/deepspeed.txt
	$(PYTHON) -m venv .venv-deepspeed
	.venv-deepspeed/bin/pip install -q --no-compile uv torch==2.13.0
	DS_ACCELERATOR=cpu .venv-deepspeed/bin/uv pip install -q -p .venv-deepspeed -r requirements/deepspeed.txt -e .
	touch $@

.venv-benchmark/ready: setup.py requirements/benchmark.txt
	$(PYTHON) -m venv .venv-benchmark
	.venv-benchmark/bin/pip install -q --no-compile uv torch==2.13.0
	DS_ACCELERATOR=cpu .venv-benchmark/bin/uv pip install -q -p .venv-benchmark -r requirements/benchmark.txt -e ".[hf]"
	touch $@

.venv-oldest/ready: setup.py requirements/oldest.txt
	$(PYTHON310) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q uv
	.venv-oldest/bin/uv pip install -q -p .venv-oldest -r requirements/oldest.txt -e .
	touch $@

.venv-newest/ready: setup.py requirements/common.txt
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q uv
	.venv-newest/bin/uv pip install -q -p .venv-newest -r requirements/common.txt timm torchao -e .
	touch $@

.venv-demo/ready: setup.py
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q torch==2.13.0 -e .
	touch $@

.venv-demo/ready-hf: .venv-demo/ready
	.venv-demo/bin/pip install -q -e ".[hf]"
	touch $@
