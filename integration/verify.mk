# `make test-verify` runs `minimoment verify` on DeepSpeed releases with known faults. Each is
# installed alone in a folder, and shadows the main environment's on PYTHONPATH.
FAULTY_DEEPSPEEDS := 0.18.0 0.16.4

.PHONY: test-verify

test-verify: .venv-deepspeed-0.18.0/.ready
	$(BIN)/pytest -p no:cacheprovider -s integration/verify

$(FAULTY_DEEPSPEEDS:%=.venv-deepspeed-%/.ready): .venv-deepspeed-%/.ready: | $(READY)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/pip install -qq --no-deps --no-build-isolation \
		--upgrade --target .venv-deepspeed-$* deepspeed==$*
	touch $@
