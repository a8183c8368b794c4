"""The declarations of the roles and modules, and the archives that they install."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ansible_collections.ratelab.stack.plugins.filter.quoting import quote_env, quote_yaml
from ansible_collections.ratelab.stack.plugins.module_utils.archive import extract_archive
from ratelab.envoy.binary import get_official_envoy
from ratelab.errors import InputError, LabError
from ratelab.lab.rule_files import get_rule_path
from ratelab.paths import DATA
from ratelab.provision import artifacts, downloads
from ratelab.provision.topology import PORTS

ROLES = sorted((DATA / "roles").iterdir())


def read_defaults(role):
    path = role / "defaults/main.yml"
    return yaml.safe_load(path.read_text()) if path.exists() else {}


def describe_options(options):
    """Reduce an argument spec, or its documentation, to what both state."""
    return {
        name: (
            option.get("type", "str"),
            option.get("default"),
            option.get("required", False),
            describe_options(option.get("options") or option.get("suboptions") or {}),
        )
        for name, option in options.items()
    }


@pytest.mark.parametrize("role", ROLES, ids=lambda role: role.name)
def test_argument_spec_declares_every_default(role):
    specs = yaml.safe_load((role / "meta/argument_specs.yml").read_text())["argument_specs"]
    assert list(specs["main"]["options"]) == list(read_defaults(role))


@pytest.mark.parametrize("name", sorted(path.stem for path in DATA.glob("plugins/modules/*.py")))
def test_module_documentation_matches_its_options(name):
    module = importlib.import_module(f"ansible_collections.ratelab.stack.plugins.modules.{name}")
    assert describe_options(yaml.safe_load(module.DOCUMENTATION).get("options", {})) == describe_options(module.OPTIONS)


def test_collection_has_the_version_of_the_package():
    assert yaml.safe_load((DATA / "galaxy.yml").read_text())["version"] == importlib.metadata.version("ratelab")


def test_roles_default_to_the_ports_of_a_lab():
    role_ports = {
        name: value for role in ROLES for name, value in read_defaults(role).items() if name.endswith("_port")
    }
    lab_ports = {spec.variable: spec.default for specs in PORTS.values() for spec in specs.values()}
    assert role_ports.items() <= lab_ports.items()


@settings(max_examples=50)
@given(st.text("ab '\"\\$`%{}#;=é(){}!*"))
def test_environment_value_stays_literal(value):
    script = f'VALUE={quote_env(value)}; printf %s "$VALUE"'
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout == value


@given(st.text() | st.lists(st.text()))
def test_yaml_value_round_trips_on_one_line(value):
    assert yaml.safe_load(f"key: {quote_yaml(value)}") == {"key": value}
    assert "\n" not in quote_yaml(value)


@pytest.mark.parametrize("domain", ["../up", ".hidden", "a/b", "edge"])
def test_any_domain_gets_a_visible_file_in_the_rules_directory(domain):
    path = Path(get_rule_path(domain))
    assert path.parent == Path("runtime/config")
    assert not path.name.startswith(".")


def test_services_import_only_what_hosts_get(tmp_path):
    extract_archive(Path(artifacts.build_code_artifact().path).read_bytes(), tmp_path)
    script = (
        "import sys, ratelab.echo.server, ratelab.relay.__main__, ratelab.limiter.server; "
        "print(ratelab.__file__, *sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.startswith(str(tmp_path))
    assert not {"pydantic", "rich", "redis", "ansible"} & set(output.split())
    subprocess.run([sys.executable, "-c", "import ratelab.scenario.load_plan"], cwd=tmp_path, check=True)


def test_binary_for_another_architecture_is_rejected():
    machine = artifacts.CONTROLLER_MACHINE
    other_machine = "aarch64" if machine == "x86_64" else "x86_64"
    with pytest.raises(InputError, match=f"is built for {machine}, not {other_machine}"):
        artifacts.validate_binary(get_official_envoy(), other_machine)


def test_package_with_another_checksum_is_rejected(tmp_path):
    package = downloads.REDIS_PACKAGES["redis"][1]._replace(sha256="0" * 64)
    with pytest.raises(LabError, match=r"Cannot download openssl .*SHA-256 is 9c15"):
        downloads.download_conda_package(package, "x86_64", tmp_path / "package")


def test_pip_failure_reports_its_exit_status_and_stderr(tmp_path):
    with pytest.raises(LabError, match=r"(?s)pip exited with status 1.*ERROR: .*uvloop.*package index"):
        downloads.download_wheels(["--isolated", "--no-index", "uvloop"], "x86_64", "3.11", tmp_path)
