"""Reads a user's Envoy config, and lints what can be seen without running it."""
