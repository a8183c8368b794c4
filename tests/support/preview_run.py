"""A run directory with a chosen history, which has only the columns that a preview reads."""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from ratelab.envoy.capture import CAPTURE_FILE, capture_traffic
from ratelab.outcomes import Reason
from ratelab.provision.layout import plan_services
from ratelab.provision.topology import Topology
from ratelab.scenario.loading import parse_scenario
from ratelab.storage.run_directory import RunDirectory, RunManifest, ServiceRecord

START = 1_767_225_600  # midnight, a boundary of every window up to a day


def write_run(path: Path, scenario_text: str, seconds: ArrayLike, **columns: ArrayLike) -> Path:
    """One request at each of `seconds`. Other columns default to their first value."""
    path.mkdir(parents=True)
    directory, scenario = RunDirectory(path), parse_scenario(scenario_text, "scenario")
    directory.scenario.write_text(scenario.dump_resolved())
    (path / CAPTURE_FILE).write_text(capture_traffic(scenario).dump_json())
    planned_services = plan_services(scenario, Topology.for_single_host("local"))
    services = [ServiceRecord.model_validate(service, from_attributes=True) for service in planned_services]
    manifest = RunManifest(engine="bundled", command="ratelab run", services=services, start=START)
    directory.write_manifest(manifest)
    categories = {
        "proxy": [proxy.name for proxy in manifest.get_services("envoy")],
        "class": list(scenario.traffic.mix),
        "reason": [reason.name.lower() for reason in Reason],
    }
    sent = np.round((START + np.asarray(seconds)) * 1e6).astype(np.int64)
    history = pl.DataFrame(
        {"sent": sent, "client": 0} | {name: values[0] for name, values in categories.items()} | columns
    )
    history = history.cast({"sent": pl.Datetime("us", "UTC"), "client": pl.UInt32})
    history.cast({name: pl.Enum(values) for name, values in categories.items()}).write_parquet(directory.history)
    return path
