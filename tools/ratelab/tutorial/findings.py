"""Builds the report of step 8 from the values that the other steps observed."""

from ratelab.tutorial.artifacts import (
    BUCKET_SIZE,
    FREE_LIMIT,
    GLOBAL,
    LOCAL,
    OUTAGE,
    REMAINING,
    REQUEST_KEYS,
    Artifacts,
    compute_totals,
    count_admitted,
    format_values,
    parse_values,
)


def build_report(artifacts: Artifacts, redis_count: int) -> str:
    """`redis_count` is the number of step 5's requests that Redis counted."""
    remaining, outage = parse_values(artifacts[REMAINING]), parse_values(artifacts[OUTAGE])
    global_total, request_count = count_admitted(artifacts[GLOBAL]), len(REQUEST_KEYS)
    local_a, local_b = (count_admitted(artifacts[LOCAL], proxy) for proxy in "ab")
    findings = [
        f"The global limit admitted {global_total} of {request_count} free requests across both proxies, and Redis "
        f"counted {redis_count}. The remaining pro quota was {remaining['a'] or 'unknown'} after a request to A, "
        f"and {remaining['b'] or 'unknown'} after the next request, to B.",
        f"The local limit admitted {local_a + local_b} of {request_count}: {local_a} at A and {local_b} at B. "
        "Each proxy has its own token bucket.",
        f"With three proxies the global limit stays at {FREE_LIMIT} per hour, because they share one counter. "
        f"The local limit grows from {2 * BUCKET_SIZE} to {3 * BUCKET_SIZE}, because the third proxy adds a bucket.",
        f"With the rate limit service stopped, a free request got {outage['down_code']}: the proxy failed "
        f"{'open' if outage['down_code'] == '200' else 'closed'}. "
        f"A's stats show error={outage['error']} and failure_mode_allowed={outage['allowed']}.",
        "The two limits are used together. The local limit needs no network request, so it shields the rate limit "
        "service from a flood and still applies during an outage. The global limit keeps the quota exact for any "
        "number of proxies.",
    ]
    if redis_count and global_total < FREE_LIMIT:
        findings.append(
            f"This pass got {global_total} of the hour's {FREE_LIMIT}, because earlier requests had used the quota. "
            "That too shows a shared counter: it is in Redis, so it outlives any one pass and any one proxy."
        )
    totals = compute_totals(artifacts) | {"counted_in": "redis" if redis_count else "envoy"}
    return format_values(totals) + "\n" + "".join(f"- {finding}\n" for finding in findings)
