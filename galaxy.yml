namespace: ratelab
name: stack
version: 0.1.0
description: Roles for Envoy, a rate limit service, Redis and Locust, as sandboxed systemd units
authors: [ratelab contributors]
readme: README.md
tags: [infrastructure, networking]
# The roles' lookups also need the Python package ratelab on the controller.
build_ignore:
  - ".*"
  - "*.bundle"
  - "*.tar.gz"
  - Makefile
  - ansible.cfg
  - benchmarks
  - dist
  - docs
  - inventory.ini
  - locustfiles
  - pyproject.toml
  - runs
  - scenarios
  - templates/*.css
  - templates/*.js
  - templates/init
  - templates/preview
  - templates/report
  - templates/ui
  - templates/uplot
  - tests/[!s]*
  - tests/s[!a]*
  - tools
