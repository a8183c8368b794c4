"""An entry of the `faults` section."""

import math
import re
import shlex
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationError,
    WithJsonSchema,
    create_model,
    model_validator,
)

from ratelab.errors import InputError
from ratelab.scenario.units import AnyCase, Duration, Section, describe_validation_error
from ratelab.services import FAULT_TYPES

_OPTIONS_BY_ACTION = {action: fault_type.options for action, fault_type in FAULT_TYPES.items()} | {
    "run": ("repair", "for"),
    "random": ("for",),
}
_REQUIRED_OPTIONS = {"slow": ("by", "50ms"), "flap": ("every", "2s")}


def _parse_share(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d*\.?\d+) *%", value.strip())) or not 0 < float(match[1]) <= 100:
        raise ValueError(f"{value} is not a share; expected a percentage above 0% and up to 100%, such as 10%")
    return float(match[1]) / 100


def _require_list(value: object) -> object:
    if isinstance(value, str):
        raise ValueError("no shell splits the command; expected a list of arguments, such as [kubectl, get, pods]")
    return value


Share = Annotated[
    float,
    BeforeValidator(_parse_share),
    PlainSerializer(lambda share: f"{share * 100:.6f}".rstrip("0").rstrip(".") + "%"),
    WithJsonSchema({"type": "string"}),
]
Command = Annotated[
    list[Annotated[str, Field(pattern=r"^[^\x00]*$")]], Field(min_length=1), BeforeValidator(_require_list)
]
ServiceName = Annotated[str, AnyCase]


class RandomFaults(Section):
    count: Annotated[int, Field(ge=1, le=200)]
    """The number of faults."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The same seed, lab and duration give the same schedule."""


_ACTION_FIELDS: dict[str, Any] = {
    action: (ServiceName | None, Field(None, description=fault_type.description))
    for action, fault_type in FAULT_TYPES.items()
}


class Fault(create_model("FaultActions", __base__=Section, **_ACTION_FIELDS)):  # type: ignore[misc]
    random: RandomFaults | None = None
    """A schedule drawn from all fault types, between `at` and `for` later."""
    run: Command | None = None
    """With `--target` and `--allow-commands`: the command that injects the fault, as a list of arguments."""
    repair: Command | None = None
    """The command that undoes `run`. It also runs after Ctrl-C or an error."""
    peer: ServiceName | None = Field(None, alias="from")
    """The other end of the links that `partition` cuts. The default is all links."""
    by: Annotated[Duration, Field(ge=0.001)] | None = None
    """The latency that `slow` adds."""
    jitter: Duration | None = None
    """How far that latency varies, up and down."""
    share: Share | None = None
    """Of the requests that `slow` delays (default: 100%), or of the slots that `reshard` moves (default: 10%)."""
    every: Annotated[Duration, Field(ge=0.05)] | None = None
    """The period of `flap` and `reset`. For a rolling `restart`, the pause after each replica (default: 1s)."""
    rolling: bool | None = None
    """Whether `restart` takes one replica after another."""
    at: Duration = 0
    """The time from the start of the load. At 0, the fault is applied before the first request."""
    duration: Annotated[Duration, Field(gt=0)] | None = Field(None, alias="for")
    """The time until the repair (default: the end of the load). For `restart`, until each start (default: 0s)."""

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if (count := sum(bool(getattr(self, action)) for action in _OPTIONS_BY_ACTION)) != 1:
            raise ValueError(f"the fault has {count} actions; expected exactly one of {', '.join(_OPTIONS_BY_ACTION)}")
        action, keys = self.action, self.dump_keys()
        accepted = ("at", *_OPTIONS_BY_ACTION[action])
        for key in (key for key in keys if key not in (action, *accepted)):
            raise ValueError(f"{action} takes no {key}; expected only {', '.join(accepted)}")
        if (required := _REQUIRED_OPTIONS.get(action)) and required[0] not in keys:
            raise ValueError(f"{action} needs {required[0]}, as in {{{action}: ratelimit, {': '.join(required)}}}")
        if action == "reset" and self.duration and not self.every:
            raise ValueError("a reset without every happens once, so it takes no for. Add every: 500ms, or remove for")
        if action == "restart" and self.every and not self.rolling:
            raise ValueError("every is the pause of a rolling restart. Add rolling: true, or use flap")
        return self

    @property
    def action(self) -> str:
        return next(action for action in _OPTIONS_BY_ACTION if getattr(self, action))

    @property
    def target(self) -> str:
        return shlex.join(self.run) if self.run else str(getattr(self, self.action))

    @property
    def label(self) -> str:
        return f"{self.action} {self.target}" + (f" from {self.peer}" if self.peer else "")

    @property
    def count(self) -> int:
        return self.random.count if self.random else 1

    @property
    def is_lasting(self) -> bool:
        """False for a fault that ends by itself."""
        if self.action == "reset":
            return bool(self.every)
        return self.action != "restart" and "for" in _OPTIONS_BY_ACTION[self.action]

    @property
    def end(self) -> float:
        """The planned time of the repair. For a fault that ends by itself, a lower bound."""
        return self.at + (self.duration or (math.inf if self.is_lasting else 0))

    def dump_keys(self) -> dict[str, Any]:
        """As in a scenario file."""
        return dict(self.model_dump(mode="json", by_alias=True, exclude_defaults=True))


def parse_fault(keys: dict[str, Any], location: str) -> Fault:
    try:
        fault: Fault = Fault.model_validate(keys)
    except ValidationError as error:
        detail = error.errors()[0]
        key = f"{detail['loc'][-1]}: " if detail["loc"] else ""
        raise InputError(location, key + describe_validation_error(detail)) from None
    return fault
