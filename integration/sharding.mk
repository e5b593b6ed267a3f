OLDEST_PYTHON ?= python3.10
OLDEST := .venv-oldest

.PHONY: test-8-ranks test-oldest sharding-table

test-8-ranks: $(READY)
	MINIMOMENT_RANKS=8 $(BIN)/pytest tests/torch/engines/test_sharding.py

$(OLDEST)/.ready: integration/sharding/oldest.txt pyproject.toml
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -qq -r $< -e .
	touch $@

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest -k "not triton" \
		tests/kernels/test_oracle.py tests/torch/test_contract.py tests/torch/test_backward.py \
		tests/torch/checkpoints tests/torch/engines

sharding-table: $(READY)
	$(BIN)/python integration/sharding/table.py
