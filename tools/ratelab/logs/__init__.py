"""Reads access logs into columns."""
