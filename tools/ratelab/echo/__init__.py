"""The API behind the proxies, and the stubs for the other services that a user's config calls."""

STATS_PATH = "/.ratelab/stats"
ARRIVALS_PATH = f"{STATS_PATH}?arrivals"  # adds a count for each tenth of a second, for the last hour
AUTH_HEADER = "x-ratelab-auth"
"""JSON with the `headers` and `metadata` that the authorization stub returns."""
RESPONSE_HEADER = "x-ratelab-response"
"""JSON with the `headers` and `body` that the API returns."""
