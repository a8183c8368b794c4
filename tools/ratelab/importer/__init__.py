"""Derives a scenario from a user's rule files and Envoy config."""
