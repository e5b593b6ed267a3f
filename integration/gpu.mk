# The contract suite and the Triton kernels' own tests on a real GPU; all are skipped without one.
# `make setup` is not needed: PYTHON must have torch, Triton, NumPy, Numba, Typer, Rich,
# pytest and Hypothesis.
GPU_TESTS := $(addprefix tests/,$(addsuffix .py,kernels/test_oracle kernels/test_rounding \
	kernels/test_shards kernels/gpu/test_kernels torch/test_contract \
	torch/test_small_steps kernels/test_outliers torch/test_graphs \
	torch/checkpoints/test_checkpoints tools/bench/test_gpu_bench \
	torch/layerwise/test_any_gpu torch/muon/test_newton_schulz))

.PHONY: gpu-report test-gpu test-triton test-simulated test-simulated-model

test-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest --gpu $(GPU_TESTS)

# Those tests, `bench` and Trainer runs, within ten minutes: docs/gpu-report.md.
gpu-report:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu_report \
		$(FLAGS) $(GPU_TESTS)

# Every case under Triton's interpreter and compiler, where CI takes a subset.
test-triton: $(READY)
	$(BIN)/pytest --all-cases -k "triton or gpu" $(GPU_TESTS) tests/kernels/gpu/test_compiled.py

# The contract suite on the simulated GPU, where CI takes a subset. FLAGS=--all-cases takes all.
test-simulated: $(READY)
	for name in device sm_75 sm_90; do \
		$(BIN)/pytest -n 2 --simulate $$name $(FLAGS) tests/simulation tests/kernels tests/torch \
			|| exit; \
	done

# It downloads DistilGPT2. DATA is a text file to train on.
test-simulated-model: $(READY)
	$(BIN)/pytest -s integration/test_simulated_model.py
