# Needs only Python 3.11 or later. Agents and peers go in environments of their own, under .envs/.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
UV := .venv/bin/uv
# More workers than two cores, since many tests wait, and the slow ones wait most.
WORKERS = 3
slow: WORKERS = 4
PYTEST = tests/offline "$(BIN)/pytest" -q -n $(WORKERS) --dist worksteal
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct

# uv compiles nothing, so each module must be able to keep its bytecode when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint docs interop slow installs agents from-wheel from-git live bench soak fuzz clean

demo: .venv/installed .envs/hermes/installed
	@echo "make: starting the demo"
	@PATH="$(CURDIR)/.envs/hermes/agent:$$PATH" "$(BIN)/relay" demo

test: .venv/installed-dev
	@$(MAKE) --no-print-directory -j 2 lint quick

quick: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check --quiet .
	rm -rf build/types && mkdir -p build/types/relay
	cd build/types/relay && ln -s ../../../relay/* ../../../hooks ../../../exporters ../../../wrapper .
	cd build/types && "$(BIN)/lint-imports" --no-logo --no-cache ../../pyproject.toml
	cd build/types && "$(BIN)/mypy" --strict --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p relay

docs: .venv/installed-dev
	cd tests && "$(BIN)/python" -m support.reference

# Also needs npm, and chromium-headless-shell or chromium on PATH.
interop: .venv/installed-dev
	@$(MAKE) --no-print-directory -j 4 installs
	@$(MAKE) --no-print-directory slow

slow: .venv/installed-dev
	$(PYTEST) -m 'slow or interop' --durations 10

installs: from-git from-wheel agents

agents: $(foreach name,npm npm-more hermes phoenix frameworks,.envs/$(name)/installed)

from-wheel: .venv/installed-dev
	rm -rf build/lib build/wheel .envs/$@
	.venv/bin/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(call environment,.envs/$@,build/wheel/*.whl,the wheel)

from-git:
	rm -rf .envs/$@
	$(call pip_environment,.envs/$@,--no-compile "git+file://$(CURDIR)",relay from git)

# Checked before anything is installed or downloaded.
ifneq ($(filter live,$(MAKECMDGOALS)),)
ifeq ($(shell command -v llama-server),)
$(error llama-server is not on PATH. Get it from conda-forge's llama.cpp: micromamba install -c conda-forge llama.cpp)
endif
endif

live: .venv/installed-dev .envs/models/$(MODEL).gguf
	LIVE_MODEL_FILE="$(CURDIR)/.envs/models/$(MODEL).gguf" tests/offline "$(BIN)/pytest" -q -m live tests/live

bench: .venv/installed-dev .envs/hermes/installed .envs/nemo-0.10.4/installed .envs/nemo-0.7.3/installed .envs/tap/installed .envs/ccusage/installed .envs/agentsview/installed
	rm -rf build/lib
	$(call pip_environment,.envs/relay,. uv,relay and uv)
	.envs/relay/bin/uv venv --quiet --clear --python .envs/relay/bin/python .envs/relay-uv
	.envs/relay/bin/uv pip install --quiet --compile-bytecode --reinstall --python .envs/relay-uv/bin/python .
	cd tests && ./offline "$(BIN)/python" -m bench.race $(ARGS)

soak: .venv/installed-dev
	cd tests && ./offline "$(BIN)/python" -m bench.soak

fuzz: .venv/installed-dev
	"$(BIN)/python" $(PIP) atheris
	cd tests && ./offline "$(BIN)/python" -m bench.fuzz -max_total_time=$(or $(SECONDS),120)

clean:
	rm -rf .venv .envs build *.egg-info

# $(call environment,FOLDER,PACKAGES,STAGE) says one line, and shows the installer's own words only if it fails.
# uv is many times quicker than pip, but does not read pip's settings, such as a company's index. So pip is its fallback.
define environment
	@echo "make: installing $(3) in $(1)"
	@mkdir -p $(1)
	@{ { test -x $(1)/bin/python || $(PYTHON) -m venv --without-pip $(1); } \
	  && { $(UV) pip install --quiet --python $(1)/bin/python $(2) \
	    || .venv/bin/python -m pip --python $(1)/bin/python install --quiet $(2); }; \
	} >$(1)/install.log 2>&1 || { cat $(1)/install.log >&2; exit 1; }
endef

# The same with pip alone, for what is tested or measured as pipx would install it.
# A current pip writes launchers that start 10 ms sooner, which every hook gains.
define pip_environment
	@echo "make: installing $(3) in $(1)"
	@mkdir -p $(1)
	@{ { test -x $(1)/bin/python || { $(PYTHON) -m venv $(1) && $(1)/bin/python $(PIP) --upgrade pip; }; } \
	  && $(1)/bin/python $(PIP) $(2); } >$(1)/install.log 2>&1 || { cat $(1)/install.log >&2; exit 1; }
endef

$(UV):
	$(call pip_environment,.venv,uv,uv)

.venv/installed: pyproject.toml | $(UV)
	$(call environment,.venv,--editable .,relay)
	@touch $@

.venv/installed-dev: pyproject.toml | $(UV)
	$(call environment,.venv,--editable '.[dev]',relay and the test tools)
	@touch .venv/installed $@

HERMES = 'hermes-agent[anthropic,bedrock]==0.19.0'
.envs/hermes/installed: | $(UV)
	$(call environment,$(@D),$(HERMES),Hermes)
	@mkdir -p $(@D)/agent && ln -sf ../bin/hermes $(@D)/agent/hermes
	@touch $@

.envs/phoenix/installed: | $(UV)
	$(call environment,$(@D),arize-phoenix==20.26.1 'opentelemetry-sdk<1.45' 'opentelemetry-instrumentation>=0.60b0',Phoenix)
	@touch $@

FRAMEWORKS = openai-agents==0.28.0 'pydantic-ai-slim[openai,anthropic]==2.82.0' langgraph==1.3.6 langchain-openai==1.8.11
.envs/frameworks/installed: | $(UV)
	$(call environment,$(@D),$(FRAMEWORKS),three agent frameworks)
	@touch $@

.envs/npm/installed:
	npm install --silent --no-package-lock --no-audit --prefix $(@D) @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3
	@touch $@

.envs/npm-more/installed:
	npm install --silent --no-package-lock --no-audit --prefix $(@D) opencode-ai@1.19.5 @google/gemini-cli@0.72.0
	@touch $@

.envs/nemo-%/installed:
	$(call pip_environment,$(@D),nemo-relay-cli-bin==$*,NeMo Relay $*)
	@touch $@

.envs/tap/installed:
	$(call pip_environment,$(@D),claude-tap==0.1.146,claude-tap)
	@touch $@

.envs/agentsview/installed: | $(UV)
	$(call environment,$(@D),agentsview==0.46.1,agentsview)
	@touch $@

.envs/ccusage/installed:
	npm install --silent --no-package-lock --no-audit --prefix $(@D) ccusage@20.0.24
	@touch $@

.envs/gguf/installed: | $(UV)
	$(call environment,$(@D),gguf==0.19.0 huggingface_hub numpy,the model converter)
	@touch $@

.envs/models/%.gguf: tests/live/fetch_model.py | .envs/gguf/installed
	@echo "make: downloading $* and converting it, once"
	@.envs/gguf/bin/python $< "$*" "$@"
