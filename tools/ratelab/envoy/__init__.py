"""Runs Envoy configs: rewrites their wiring for a lab, and captures what Envoy does with each request."""
