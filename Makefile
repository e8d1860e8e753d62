# Each target sets up .venv for itself.

PYTHON ?= python3
BIN := .venv/bin
# Each worker has a core to itself, so BLAS and torch get one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadfile
DEMO := out/demo
CLIP := corpora/sample/reader/0870.wav
CODEBOOKS := wideband-2 narrowband-2 realtime-1 tokens-1

# Otherwise make would delete this marker as an intermediate file.
.SECONDARY: .venv/installed-perceptual
.PHONY: demo native web test test-all lint benchmark codebooks

demo: .venv/installed
	mkdir -p $(DEMO)
	$(BIN)/vqspeech encode $(CLIP) $(DEMO)/bundled.vqs --bitrate 600 --force
	$(BIN)/vqspeech decode $(DEMO)/bundled.vqs $(DEMO)/bundled.wav --force
	$(BIN)/vqspeech info $(DEMO)/bundled.vqs
	$(BIN)/vqspeech train corpora/sample -o $(DEMO)/own.vqb --curve $(DEMO)/curve.csv --force
	$(BIN)/vqspeech encode $(CLIP) $(DEMO)/own.vqs --codebook $(DEMO)/own.vqb --force
	$(BIN)/vqspeech decode $(DEMO)/own.vqs $(DEMO)/own.wav --codebook $(DEMO)/own.vqb --force
	$(BIN)/vqspeech report corpora/sample --bitrate 350 --bitrate 600 --bitrate 1200 \
		--html $(DEMO)/report.html --force
	@echo "Play $(DEMO)/bundled.wav and $(DEMO)/own.wav, and open $(DEMO)/report.html"

# `make native PLATFORM=android-arm64` cross-builds. docs/c.md lists the platforms.
native: .venv/installed-native
	$(BIN)/python bindings/build.py native $(if $(filter command line,$(origin PLATFORM)),--platform $(PLATFORM))

web: .venv/installed-native
	$(BIN)/python bindings/build.py web
	@echo "Run python3 -m http.server --directory build/web, and open http://localhost:8000"

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed-benchmark
	$(if $(SPEECH),,$(error give SPEECH=directory, which holds train/, dev/ and wideband/))
	$(BIN)/pip install --quiet --no-deps distillmos xls_r_sqa resemblyzer
	$(BIN)/python benchmarks/speed.py "$(SPEECH)/train" --wideband "$(SPEECH)/wideband"
	$(BIN)/python benchmarks/quality.py "$(SPEECH)"
	$(BIN)/python benchmarks/wideband.py "$(SPEECH)"

# An interrupted run leaves a checkpoint beside its output, from which the next one resumes.
codebooks: $(CODEBOOKS:%=out/codebooks/%.vqb)

# A codebook's config has its name without the version.
.SECONDEXPANSION:
out/codebooks/%.vqb: configs/$$(firstword $$(subst -, ,$$*)).toml | .venv/installed-perceptual
	$(if $(SPEECH),,$(error give SPEECH=directory, which holds the training speech))
	mkdir -p $(@D)
	$(BIN)/vqspeech train "$(SPEECH)" --config $< -o $@ --curve $(@:.vqb=.csv) --force

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
