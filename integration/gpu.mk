# The contract suite and the Triton kernels' own tests on a real GPU; all are skipped without one.
# `make setup` is not needed: PYTHON must have torch, Triton, NumPy, Numba, Typer, Rich,
# pytest and Hypothesis.
GPU_TESTS := $(addprefix tests/test_,$(addsuffix .py,oracle contract rounding checkpoints shards gpu_kernels gpu_bench))

.PHONY: test-gpu test-triton

test-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest --gpu $(GPU_TESTS)

# Every case under Triton's interpreter and compiler, where CI takes a subset.
test-triton: $(READY)
	$(BIN)/pytest --all-triton -k "triton or test_gpu" $(GPU_TESTS) tests/test_gpu_compiled.py
