import pytest

from ratelab.provision.lifecycle import provision_labs
from support.labs import load_test_scenario, use_local_location


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The lab of `ratelab up`, which the commands find through RATELAB_HOME."""
    with (
        use_local_location(tmp_path_factory.mktemp("home")) as location,
        provision_labs(load_test_scenario(), location) as fleet,
    ):
        yield fleet


@pytest.fixture(scope="module")
def lab(fleet):
    return fleet.labs[0]
