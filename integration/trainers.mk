# `make test-trainers` trains a few steps in each framework; `make test-trainers-trl` in one.
TRAINERS := llamafactory swift axolotl unsloth verl torchtitan diffusers trl lightning transformers4

.PHONY: test-trainers $(TRAINERS:%=test-trainers-%)

test-trainers: $(TRAINERS:%=test-trainers-%)

$(TRAINERS:%=test-trainers-%): test-trainers-%: .venv-%/.ready
	.venv-$*/bin/pytest -p no:cacheprovider $(or $(TRAINER_TESTS_$*),integration/trainers/test_$*.py)

TRAINER_TESTS_llamafactory := $(wildcard integration/trainers/test_llamafactory*.py)
TRAINER_TESTS_lightning := $(wildcard integration/trainers/test_lightning*.py)

# The oldest supported transformers runs the Trainer's own tests.
TRAINER_TESTS_transformers4 := tests/trainers/test_trainer.py tests/trainers/test_backward.py \
	tests/trainers/test_layerwise.py tests/trainers/test_offload.py tests/trainers/test_run_options.py \
	tests/tools/plan/test_from_trainer.py

# Bytes a parameter, in the project's own environment.
.PHONY: test-trainers-memory
test-trainers-memory: $(READY)
	$(BIN)/pytest -s -p no:cacheprovider integration/trainers/test_memory.py

$(TRAINERS:%=.venv-%/.ready): .venv-%/.ready: integration/trainers/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -qq --no-compile -c $< torch
	.venv-$*/bin/pip install -qq --no-compile -r $< pytest hypothesis -e .
	touch $@
