"""Executes a scenario, and records it in a run directory."""
