"""Parses and formats durations: `250ms`, `1m30s`, `10 seconds`."""

import re

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "second": 1}
_UNIT_SECONDS |= {"m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": 86400, "day": 86400}
_UNIT_SECONDS |= {f"{unit}s": seconds for unit, seconds in _UNIT_SECONDS.items() if len(unit) > 2}
_COMPONENT = r"(\d{1,12}(?:\.\d+)?|\.\d+)\s*([a-zµ]+)\s*"


def parse_duration(text: str) -> float:
    normalized = text.strip().lower()
    components = re.findall(_COMPONENT, normalized)
    if normalized != "0" and not (
        re.fullmatch(f"(?:{_COMPONENT})+", normalized) and all(unit in _UNIT_SECONDS for _, unit in components)
    ):
        raise ValueError(f"{text} is not a duration. Give it a unit, as in 250ms, 12s or 5m")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in components)


def format_exact_duration(seconds: float) -> str:
    """Format with millisecond precision: `90s`, `250ms`."""
    millis = round(seconds * 1000)
    return f"{millis}ms" if millis % 1000 else f"{millis // 1000}s"
