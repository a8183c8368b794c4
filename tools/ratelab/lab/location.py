"""Where labs are: on the hosts of an inventory, or in a directory on this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from ratelab.scenario.engine import Engine


def get_state_directory() -> Path:
    """Return the directory that holds the local labs."""
    return Path(os.environ.get("RATELAB_HOME") or platformdirs.user_state_path("ratelab")).absolute()


@dataclass(frozen=True)
class LabLocation:
    inventory: Path | None = None
    ansible_args: Sequence[str] = ()
    ratelimit: Path | None = None
    """An envoyproxy/ratelimit binary, to run instead of the bundled limiter."""
    directory: Path = field(default_factory=lambda: get_state_directory() / "lab")
    """The lab directory when there is no inventory. The default is that of `ratelab up`."""

    @property
    def engine(self) -> Engine:
        """An inventory's `ratelimit_binary` can still select upstream."""
        return "upstream" if self.ratelimit else "bundled"
