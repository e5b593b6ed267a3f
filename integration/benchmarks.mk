.PHONY: quality quality-one-card quality-muon performance test-benchmarks

# Tests the scripts in benchmarks/ on tiny models. Run it after changing them or what they import.
test-benchmarks: $(READY)
	$(BIN)/pytest integration/benchmarks

# `make quality DATA=python-docs.txt` runs the benchmark of docs/quality.md, or resumes it.
quality: $(READY)
	$(BIN)/python -m benchmarks.quality run --data "$(DATA)" --compile

# `make quality-one-card DATA=wiki_demo.txt` gives the one-card tables of docs/quality.md, and resumes too.
quality-one-card: $(READY)
	$(BIN)/python -m benchmarks.one_card.quality "$(DATA)"

# `make quality-muon DATA=alpaca_en_demo.json` does the same for docs/muon.md.
quality-muon: $(READY)
	$(BIN)/python -m benchmarks.quality.muon "$(DATA)"

# The tables of docs/performance.md and gpu.md. `PARTS="steps start"` picks some.
performance: $(READY) .venv-peers/.ready
	PATH="$(abspath $(BIN)):$$PATH" PYTHONPATH=.venv-peers \
		$(BIN)/python -m benchmarks.performance $(if $(PARTS),--parts $(PARTS))

# In a folder of their own, because transformers and PEFT change course when they find torchao.
# Lightning is there too, since the tests' environment does without it.
.venv-peers/.ready: benchmarks/performance/peers.txt | $(READY)
	$(BIN)/pip install -qq --no-deps --upgrade --target .venv-peers -r $<
	touch $@
