# Each target sets up a virtual environment of its own. PYTHON=... chooses the interpreter.
PYTHON ?= python3

.PHONY: demo test check

demo: .venv/installed
	.venv/bin/python main.py --compare --color --file examples/inventory.py \
		--prompt "Rewrite this code with the method running_low renamed to low_stock. Reply with the code only."

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest

check: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

.venv/installed: requirements.txt
.venv-dev/installed: requirements-dev.txt requirements.txt
.venv/installed .venv-dev/installed:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || { \
		echo "error: Python 3.10 or later is needed, and $(PYTHON) is older or missing;" \
			"name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		-r requirements$(findstring -dev,$@).txt
	@touch $@
