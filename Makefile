# Each target sets up a virtual environment of its own. PYTHON=... chooses the interpreter.
PYTHON ?= python3

.PHONY: demo serve quick test simulated-mac check docs/trace.html

demo: .venv/installed
	.venv/bin/python main.py --compare --color --file examples/inventory.py \
		--prompt "Rewrite this code with the method running_low renamed to low_stock. Reply with the code only."

# The pages that the README begins with. Their picture needs Chromium.
TRACE = .venv-dev/bin/python main.py --model HuggingFaceTB/SmolLM2-360M-Instruct --compare \
	--file examples/cat.txt --prompt "Rewrite this with the cat as a dog."
docs/trace.html: .venv-dev/installed
	$(TRACE) --drafter lookup --n-draft 6 --trace $@
	$(TRACE) --trace docs/trace-auto.html
	.venv-dev/bin/python -m scripts.trace_picture $@ docs/trace.png

# FLAGS=... goes to main.py.
serve: .venv/server
	.venv/bin/python main.py --serve $(FLAGS)

quick: .venv-dev/installed
	HF_HUB_OFFLINE=1 .venv-dev/bin/python -m pytest -n logical --maxprocesses 4 --dist worksteal -m "not slow"

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest -n logical --maxprocesses 4 --dist worksteal

# Run the tests on Linux as a Mac sees them. TESTS=test runs all of them.
TESTS ?= quick
simulated-mac:
	PYTHONPATH="$(CURDIR)/tests/support/mac" $(MAKE) $(TESTS)

check: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy --platform linux
	.venv-dev/bin/mypy --platform darwin --cache-dir .mypy_cache/darwin

.venv/server: .venv/installed pyproject.toml
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[server]'
	@touch $@

# The minor versions of Python 3 for which all that is required has wheels.
NEWEST = 14
.venv/installed: OLDEST = 10
.venv-dev/installed: OLDEST = 11

.venv/installed: requirements.txt
.venv-dev/installed: requirements-dev.txt requirements.txt
.venv/installed .venv-dev/installed:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, $(OLDEST)) <= sys.version_info[:2] <= (3, $(NEWEST)))' 2>/dev/null || { \
		echo "error: this needs Python 3.$(OLDEST) to 3.$(NEWEST), which $(PYTHON) is not;" \
			"name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c 'import platform as p, sys; v = p.mac_ver()[0]; sys.exit(bool(v) and (p.machine() != "arm64" or int(v.split(".")[0]) < 14))' || { \
		echo "error: on a Mac, MLX needs macOS 14 or later and a native arm64 Python;" \
			"install one, and name it with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		-r requirements$(findstring -dev,$@).txt
	@touch $@
