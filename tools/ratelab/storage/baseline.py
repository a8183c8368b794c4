"""The schema of `baseline.json`: what `--baseline` measured, kept so that the run can be analyzed on its own."""

from statistics import fmean
from typing import Self

from pydantic import BaseModel


class Measurement(BaseModel):
    value: float
    noise: float
    is_duration: bool = False
    is_two_sided: bool = False
    """Whether a decrease is a regression too."""


class Baseline(BaseModel):
    runs: list[str]
    measurements: dict[str, Measurement]

    @classmethod
    def from_runs(cls, runs: dict[str, dict[str, Measurement]]) -> Self:
        """With several runs, the noise is at least their whole spread."""
        measurements = {}
        for name in dict.fromkeys(name for run in runs.values() for name in run):
            samples = [run[name] for run in runs.values() if name in run]
            values = [sample.value for sample in samples]
            noise = max(fmean(sample.noise for sample in samples), max(values) - min(values))
            measurements[name] = samples[0].model_copy(update={"value": fmean(values), "noise": noise})
        return cls(runs=list(runs), measurements=measurements)
