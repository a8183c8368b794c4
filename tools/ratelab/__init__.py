"""Build a real rate-limiting stack, load it, break it, and prove what it admitted."""
