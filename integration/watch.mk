# `make test-watch` watches every engine and precision, and DeepSpeed releases with known faults.
# It leaves the runs of docs/watching.md, and their plot, in build/watch.
.PHONY: test-watch watch-cost watch-alarms

test-watch: .venv-deepspeed-0.18.0/.ready .venv-deepspeed-0.16.4/.ready
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -p no:cacheprovider -s integration/watch

# The time and memory that watching adds, for the table of docs/testing.md.
watch-cost: $(READY)
	$(BIN)/python -m benchmarks.watching.cost

# `make watch-alarms TEXT=wiki_demo.txt INSTRUCTIONS=alpaca_en_demo.json` trains the planted faults
# and the sound runs of docs/testing.md, and scores their reports. It resumes.
watch-alarms: .venv-trl/.ready
	.venv-trl/bin/python -m benchmarks.watching $(TEXT) $(INSTRUCTIONS)
