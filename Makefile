PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q

.PHONY: demo test test-all lint test-install test-live test-ollama test-vllm test-vision test-clients test-agents test-deploy test-image test-report faults mutate fuzz fuzz-api bench eval fleet docs lock wheel

## A real model makes a tool call through the proxy. SERVE=1 keeps serving; GGUF=file takes your own model.
demo: .venv/.demo
	@$(BIN)/python -m examples.demo $(if $(SERVE),--serve) $(if $(GGUF),--gguf "$(GGUF)")

test: .venv/.test
	$(PYTEST) -n 2 --dist loadfile -m 'not slow'

## Adds the slow tests, and runs over every built-in format where `test` takes one of each kind.
test-all: .venv/.test
	FORMATS=all $(PYTEST) -n 2 --dist loadfile

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

## Builds the wheel in build/wheel.
wheel: $(BIN)/uv
	rm -rf build/wheel
	$(BIN)/uv build --quiet --wheel --out-dir build/wheel

## Installs the wheel as a user gets it, with no lock, in build/fresh. RESOLUTION=lowest-direct tries the lower bounds.
## CHECK is a command to run with that environment first on the PATH.
RESOLUTION ?= highest
CHECK ?= toolcall-proxy formats > /dev/null
test-install: wheel
	rm -rf build/fresh
	$(BIN)/uv venv --quiet --python $(BIN)/python build/fresh
	$(BIN)/uv pip install --quiet --compile-bytecode --python build/fresh --resolution $(RESOLUTION) \
		$(if $(filter highest,$(RESOLUTION)),,--requirements pyproject.toml) build/wheel/*.whl
	export PATH="$(CURDIR)/build/fresh/bin:$$PATH"; $(CHECK)

test-live: .venv/.test .venv/.demo .venv/.clients
	$(PYTEST) tests/live --ignore tests/live/test_ollama.py --ignore tests/live/test_vision.py

test-vision: .venv/.test .venv/.demo
	$(PYTEST) tests/live/test_vision.py

test-ollama: .venv/.test .venv/.demo
	$(PYTEST) tests/live/test_ollama.py

## vLLM's Rust front end over a scripted engine, with the real xgrammar. Needs Linux, and downloads about 250 MB.
test-vllm: .venv/.test .venv/.demo build/vllm/.complete
	PYTHONPATH=build/vllm $(PYTEST) tests/vllm

# These go outside the lock and get no dependencies, since those would include torch and CUDA.
build/vllm/.complete: Makefile | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps --only-binary :all: \
		vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.16 pyzmq==27.3.0
	@touch $@

## Needs Node.js 20 or later.
test-clients: .venv/.test .venv/.clients
	cd tests/clients && npm ci --silent --no-audit --no-fund
	$(PYTEST) tests/clients

## Needs Node.js 20 or later. AGENTS=codex,claude picks some.
test-agents: .venv/.test .venv/.demo
	$(PYTEST) tests/agents

test-deploy: .venv/.test .venv/.demo
	$(PYTEST) tests/deploy --ignore tests/deploy/test_image.py

## Needs root, buildah and debootstrap.
test-image: .venv/.test .venv/.demo
	$(PYTEST) tests/deploy/test_image.py

## Opens the report in Chromium. If there is none on the PATH, Debian's is installed, which needs root.
test-report: .venv/.test .venv/.browser
	command -v chromium > /dev/null || { apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium; }
	$(PYTEST) tests/report/browser

faults: .venv/.test
	$(BIN)/python -m tests.faults.run

## Plants a seeded sample of faults in a copy of the tree, and counts those that the tests notice. FLAGS=--help lists the options.
mutate: .venv/.test .venv/.demo .venv/.mutate
	$(BIN)/python -m tests.mutation.run $(FLAGS)

fuzz-api: .venv/.test .venv/.api-fuzz
	$(BIN)/python -m tests.faults.openapi

## PEERS=1 first installs transformers, vllm-router and LiteLLM, each in its own environment.
bench: .venv/.test
	$(BIN)/python -m benchmarks.run $(if $(PEERS),--install-peers)

## Compares a model's calls, retries and tasks with the proxy and without. BACKEND=url takes your own; FLAGS=--help lists the rest.
eval: .venv/.demo
	@$(BIN)/python -m benchmarks.accuracy $(if $(BACKEND),--backend-url "$(BACKEND)") $(FLAGS)

## Two proxies, Valkey and vllm-router before three scripted engines.
fleet: .venv/.test .venv/.demo
	$(BIN)/python -m benchmarks.fleet

SECONDS ?= 600
fuzz: .venv/.fuzz
	mkdir -p build/corpus
	$(BIN)/python -m tests.fuzz.fuzz_parser -max_total_time=$(SECONDS) -max_len=60 -timeout=10 -artifact_prefix=build/ build/corpus

## Writes docs/formats.md from the format files.
docs: .venv/.test
	$(BIN)/python -m tests.support.format_table > docs/formats.md

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate --custom-compile-command "make lock" pyproject.toml \
		$$($(BIN)/python -c 'import tomllib; print(*(f"--group={name}" for name in tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]))') -o requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# The package with one dependency group, at the locked versions. The tests and mypy also need the extra.
.venv/.%: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint requirements.lock --group $* \
		--editable '.$(if $(filter test lint,$*),[otel])'
	@touch $@
