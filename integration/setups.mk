# `make setups` reads five projects' examples and compares them with those projects' own parsers.
# It prints the table of docs/testing.md.
SETUPS := build/setups
SETUPS_FROM_LlamaFactory := hiyouga/LlamaFactory ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30
SETUPS_FROM_ms-swift := modelscope/ms-swift 3602360a562313afbf2ef6065fdf61f271a2c5b9
SETUPS_FROM_trl := huggingface/trl f2cd57710ae345ea6428ae95363267fcf38a3dc8
SETUPS_FROM_axolotl := axolotl-ai-cloud/axolotl 067b021c8b87a9e5e380b9173c704cf7340e30f5
SETUPS_FROM_alignment-handbook := huggingface/alignment-handbook 925acdfe4b2b4e38c3dabd1851bc418f0b656351
SETUPS_EXAMPLES := LlamaFactory ms-swift trl axolotl alignment-handbook
SETUPS_PARSERS := llamafactory swift trl axolotl handbook

.PHONY: setups
setups: $(READY) $(SETUPS_EXAMPLES:%=$(SETUPS)/examples/%/.ready)
setups: $(SETUPS_PARSERS:%=$(SETUPS)/parsers/%/.ready)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.setups.survey $(SETUPS)

# `make argument-names` rewrites the lists of the frameworks' argument names that the package ships.
SETUPS_NAMED := llamafactory swift trl axolotl paddlenlp

.PHONY: argument-names
argument-names: $(READY) $(SETUPS_NAMED:%=$(SETUPS)/parsers/%/.ready)
	OMP_NUM_THREADS=1 $(BIN)/python -m integration.setups.names $(SETUPS)/parsers

# Only their example files are used.
$(SETUPS)/examples/%/.ready: integration/setups.mk
	git init -q $(@D)
	git -C $(@D) fetch -q --depth 1 https://github.com/$(SETUPS_FROM_$*)
	git -C $(@D) checkout -q FETCH_HEAD
	touch $@

# Released packages, which are laid over the project's environment.
$(SETUPS)/parsers/%/.ready: integration/setups/%.txt integration/setups/transformers4.txt | $(READY)
	$(BIN)/pip install -qq --no-deps --no-compile --upgrade --target $(@D) -r $<
	touch $@
