# `make test-watch` watches every engine and precision, and DeepSpeed releases with known faults.
# It leaves the runs of docs/watching.md, and their plot, in build/watch.
.PHONY: test-watch watch-cost

test-watch: .venv-deepspeed-0.18.0/.ready .venv-deepspeed-0.16.4/.ready
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -p no:cacheprovider -s integration/watch

# The time and memory that watching adds, for the table of docs/watching.md.
watch-cost: $(READY)
	$(BIN)/python -m benchmarks.watching
