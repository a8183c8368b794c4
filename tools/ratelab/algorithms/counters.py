"""The counter class of each algorithm: `COUNTER` in the module that `rules.Algorithm` names."""

from importlib import import_module
from typing import get_args

from ratelab.algorithms.base import AlgorithmCounter
from ratelab.rules import Algorithm

COUNTERS: dict[Algorithm, type[AlgorithmCounter]] = {
    name: import_module(f"{__package__}.{name}").COUNTER for name in get_args(Algorithm)
}
