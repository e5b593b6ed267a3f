.PHONY: quality quality-one-card performance

# `make quality DATA=alpaca_en_demo.json` runs the benchmark of docs/quality.md, or resumes it.
# Without DATA it only pre-trains.
quality: $(READY)
	$(BIN)/python -m benchmarks.quality run $(if $(DATA),--data "$(DATA)",--tasks pretrain long)

# `make quality-one-card DATA=wiki_demo.txt` gives the tables of docs/one-card.md, and resumes too.
quality-one-card: $(READY)
	$(BIN)/python -m benchmarks.one_card.quality "$(DATA)"

# The tables of docs/performance.md. `PARTS="steps start"` picks some.
performance: $(READY) .venv-peers/.ready
	PATH="$(abspath $(BIN)):$$PATH" PYTHONPATH=.venv-peers \
		$(BIN)/python -m benchmarks.performance $(if $(PARTS),--parts $(PARTS))

# In a folder of their own, because transformers and PEFT change course when they find torchao.
.venv-peers/.ready: benchmarks/performance/peers.txt | $(READY)
	$(BIN)/pip install -qq --no-deps --upgrade --target .venv-peers -r $<
	touch $@
