# `make quality DATA=alpaca_en_demo.json` runs the benchmark of docs/quality.md, or resumes it.
# Without DATA it only pre-trains.
.PHONY: quality

quality: $(READY)
	$(BIN)/python -m benchmarks.quality run $(if $(DATA),--data "$(DATA)",--tasks pretrain long)
