.PHONY: planning planning-measured planning-published

# The two tables of docs/planning.md.
planning: planning-measured planning-published

planning-measured: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.planning.measured

planning-published: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.planning.published
