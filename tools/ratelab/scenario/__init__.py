"""The scenario schema, its loader and validation, and the limits that apply to a request."""
