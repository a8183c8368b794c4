PYTHON ?= python3
BIN := .venv/bin
# For the browser, alert and systemd host tests. Without root, the tests that lack a program are skipped.
PACKAGES := openssl chromium prometheus prometheus-redis-exporter mmdebstrap systemd-container \
	iproute2 openssh-client nftables sshpass apt-utils debian-archive-keyring
MISSING_PACKAGES = $(shell for name in $(PACKAGES); do dpkg -s $$name >/dev/null 2>&1 || echo $$name; done)
CAN_INSTALL := $(shell [ "$$(id -u)" = 0 ] && command -v apt-get)
PYTEST := $(BIN)/pytest $(if $(CAN_INSTALL),--no-skips)

.PHONY: run install test lint packages

run: install
	$(BIN)/ratelab run

install: .venv/installed

test: lint packages
	$(PYTEST) --numprocesses 3 --dist loadfile --ignore tests/ui
	@# The live page runs its scenarios with production timeouts, so it gets the machine to itself.
	$(PYTEST) tests/ui

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PATH="$(CURDIR)/$(BIN):$$PATH" ansible-lint --offline

packages:
ifneq ($(CAN_INSTALL),)
	$(if $(MISSING_PACKAGES),apt-get update -q)
	$(if $(MISSING_PACKAGES),DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(MISSING_PACKAGES))
endif

# Debian's Python lacks ensurepip unless python3-venv is installed. Its pip, if present, can seed the environment.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "PYTHON=$(PYTHON) is not Python 3.11 or newer. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv || $(PYTHON) -m pip --python $(BIN)/python install --quiet pip

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
