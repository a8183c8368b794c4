import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from ratelab.lab.location import LabLocation
from ratelab.provision.lifecycle import remove_labs
from support.redis_server import get_redis_program

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any skipped test, unless it needs RATELIMIT_BINARY")


def pytest_collection_modifyitems(items):
    for item in items:
        programs = [program for marker in item.iter_markers("requires") for program in marker.args]
        if missing := [program for program in programs if not shutil.which(program)]:
            item.add_marker(pytest.mark.skip(reason=f"not on PATH: {', '.join(missing)}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.config.getoption("no_skips") and report.skipped and "RATELIMIT_BINARY" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Isolate the tests from the user's labs, and put the pinned redis-server and redis-cli first on PATH."""
    os.environ["RATELAB_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of hundreds of subprocesses would compile ratelab.
    os.environ["PATH"] = f"{get_redis_program('redis-server').parent}{os.pathsep}{os.environ['PATH']}"
    yield
    remove_labs(LabLocation())
