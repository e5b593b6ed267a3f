.PHONY: planning planning-measured planning-objectives planning-published planning-simulated
.PHONY: planning-resident offload-table test-planning-torchao

# The tables of docs/testing.md. Each target fails if its plans are too far off.
planning: planning-measured planning-simulated planning-resident planning-objectives planning-published

planning-measured: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.planning.measured

planning-simulated: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.planning.simulated

planning-resident: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.planning.resident

offload-table: $(READY)
	$(BIN)/python -m tests.tools.plan.offload_table

# TRL 1.15 began to make logits in tiles, so a release on each side of it is run. A folder with
# another name than site-packages would make `datasets` try to pickle pyarrow itself.
PLANNED_TRLS := 1.20.0 1.14.2

planning-objectives: $(PLANNED_TRLS:%=.venv-trl-%/.ready)
	for release in $(PLANNED_TRLS); do \
		OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv-trl-$$release/site-packages \
			$(BIN)/python -m integration.planning.objectives || exit; \
	done

$(PLANNED_TRLS:%=.venv-trl-%/.ready): .venv-trl-%/.ready: integration/planning/beside-trl.txt | $(READY)
	$(BIN)/pip install -qq --no-deps --upgrade --target .venv-trl-$*/site-packages -r $< trl==$*
	touch $@

planning-published: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.planning.published

test-planning-torchao: .venv-peers/.ready
	PYTHONPATH=.venv-peers $(BIN)/pytest -p no:cacheprovider integration/planning/test_torchao.py
