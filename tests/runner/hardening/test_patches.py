"""A mitigation as a patch to the user's files."""

import json
import subprocess
import textwrap
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.envoy_config.sources import load_envoy_config
from ratelab.runner.hardening.mitigations import HEALTH_CHECK, Mitigation, build_retry_policy
from ratelab.runner.hardening.patches import apply_to_scenario, patch_files
from ratelab.runner.hardening.yaml_patch import patch_text
from ratelab.scenario.loading import find_scenario, load_scenario

CONFIG = "# Ours.\n" + (Path(__file__).parents[2] / "importer/data/envoy.yaml").read_text().replace(
    "deny: true", "deny: false"
)
LAB_KEYS = {
    "timeout": "0.25s",
    "retry_policy": build_retry_policy(0.25),
    "limiter_cluster": {"health_checks": [HEALTH_CHECK]},
}
BUCKET = {"max_tokens": 5, "tokens_per_fill": 5, "fill_interval": "1s"}
FORMATS = {
    "yaml": CONFIG,
    "crlf and bom": "\ufeff" + CONFIG.replace("\n", "\r\n"),
    "no final newline": CONFIG.rstrip(),
    "json": json.dumps(yaml.safe_load(CONFIG), indent=2),
    "configmap": "kind: ConfigMap\napiVersion: v1\ndata:\n  envoy.yaml: |\n"
    + textwrap.indent(CONFIG, "    ")
    + "metadata: {}\n",
}
MAPPINGS = st.recursive(
    st.integers() | st.text("ab: #", max_size=4),
    lambda values: st.dictionaries(st.sampled_from("klmn"), values) | st.lists(values, max_size=2),
    max_leaves=8,
)


def apply_patch(changes):
    subprocess.run(["patch", "-p0", "--binary"], input="".join(change.diff for change in changes).encode(), check=True)


@settings(max_examples=40)
@given(*[st.dictionaries(st.sampled_from("klmn"), MAPPINGS, min_size=1)] * 2, st.sampled_from([True, False, None]))
def test_a_patched_text_reads_as_the_new_value(old, changes, flow_style):
    text = yaml.safe_dump(json.loads(json.dumps(old)), default_flow_style=flow_style)
    assert yaml.safe_load(patch_text(text, yaml.compose(text), old, old | changes)) == old | changes


@pytest.mark.parametrize("name", FORMATS)
def test_the_patched_config_is_the_one_that_was_tried(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (path := Path("envoy.yaml")).write_bytes(FORMATS[name].encode())
    scenario = load_scenario("two-envoys", ["routes=", f"envoy={path.absolute()}"])
    mitigation = Mitigation("all", "", LAB_KEYS | {"limiters": 2}, {2: BUCKET}, [1])
    changes, steps = patch_files(scenario, mitigation, None, path)
    apply_patch(changes)
    assert load_envoy_config(path).bootstrap == apply_to_scenario(scenario, mitigation).config.bootstrap
    assert steps == ["run 2 limiters, so that Envoy's cluster has each as an endpoint."]
    removed = [line for line in changes[0].diff.splitlines()[2:] if line.startswith("-")]
    assert len(removed) <= 8, removed


def test_the_patched_scenario_is_the_one_that_was_tried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path("s.yaml")).write_text(find_scenario("two-envoys").read_text() + "# Ours.\n")
    scenario, mitigation = load_scenario(path), Mitigation("all", "", LAB_KEYS | {"fallback": True}, {1: BUCKET}, [1])
    apply_patch(patch_files(scenario, mitigation, path, None)[0])
    assert load_scenario(path).dump_resolved() == apply_to_scenario(scenario, mitigation).dump_resolved()
    assert "# Ours." in path.read_text()
