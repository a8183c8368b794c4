"""Says what traffic cannot show about a rule, so that no rejection is not mistaken for no effect."""

from ratelab.rules import Rule


def format_span(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def find_caveat(rule: Rule, request_count: int, traffic_seconds: float) -> str | None:
    if not request_count:
        return "no request met it"
    # The first and the last request of a full window are a little less than its length apart.
    if (length := max((window.seconds for window in rule.windows), default=0)) * 0.98 > traffic_seconds:
        return f"its window of {format_span(length)} is longer than the {format_span(traffic_seconds)} of traffic"
    return None
