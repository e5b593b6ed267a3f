# The Trainers of paddlenlp and paddleformers pin different dependencies, so each has an
# environment of its own. Neither holds torch.
PADDLE_TRAINERS := paddlenlp paddleformers

.PHONY: test-paddle-trainers bench-paddle

$(PADDLE_TRAINERS:%=.venv-%/.ready): .venv-%/.ready: integration/paddle/requirements-%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -qq --no-compile -r $< -e ".[paddle]"
	touch $@

test-paddle-trainers: $(PADDLE_TRAINERS:%=.venv-%/.ready)
	.venv-paddlenlp/bin/pytest --disable-warnings integration/paddle
	.venv-paddleformers/bin/pytest --disable-warnings integration/paddle

bench-paddle: .venv-paddlenlp/.ready
	.venv-paddlenlp/bin/python integration/paddle/bench.py
