"""Applies rules to recorded traffic, without a lab."""
