"""Derives a result from a stored run. It reads the run directory, and writes nothing."""
