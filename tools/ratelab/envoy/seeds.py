"""The quota that a class's `seed` uses up before the load."""

from ratelab.envoy.trace import Descriptor, Trace
from ratelab.rules import Rule

MIN_WINDOW_SECONDS = 60


def can_seed(rule: Rule) -> bool:
    """Its counter must keep the seed until the load has ended: no refill, and a window boundary that can be avoided."""
    windows = rule.windows
    return bool(windows) and all(
        window.algorithm.endswith("_window") and window.seconds >= MIN_WINDOW_SECONDS for window in windows
    )


def list_seeds(trace: Trace, seed: dict[str, int]) -> dict[str, Descriptor]:
    """By key stem, the descriptor that fills that counter. Clients with the same key stems are seeded once."""
    pairs = zip(trace.matches, trace.descriptors, strict=True)
    return {
        match.key_stem: descriptor._replace(cost=seed[match.rule.label], is_deferred=False)
        for match, descriptor in pairs
        if match and match.rule.label in seed
    }
