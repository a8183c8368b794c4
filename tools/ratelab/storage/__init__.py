"""The run directory: its files, their schemas and their migrations."""
