"""The directory of the playbooks, roles, templates, locustfiles and scenarios."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries them inside the package. In a checkout they are at the top of the repository.
DATA = _PACKAGE.parents[1] if _PACKAGE.parent.name == "tools" else _PACKAGE / "data"
