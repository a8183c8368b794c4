import json
import re
import textwrap
from contextlib import nullcontext
from pathlib import Path

import pytest

from ratelab import rules
from ratelab.errors import InputError

SAMPLES = json.loads((Path(__file__).parents[1] / "data" / "rule-files.json").read_text())


def read_ruleset(path):
    return rules.RuleSet(map(rules.parse_domain, rules.read_rule_documents(path)))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["name"])
def test_recorded_files_are_accepted_or_rejected(sample, tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_bytes(sample["text"].encode())
    if sample["expected"] == "refuse":
        with pytest.raises(InputError, match=re.escape(str(path)) + r"(:\d+|: is empty)"):
            read_ruleset(path)
    elif sample["upstream"]["loads"]:
        assert read_ruleset(path).listing == sample["upstream"]["rlconfig"]
    else:
        assert read_ruleset(path).rules


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("---\n---\ndomain: a", ":1: the first document is empty"),
        ("%YAML 1.2\n---\ndomain: a", ":1: the directive is %YAML 1.2"),
        ('\ufeff# é\ndomain: "a\\/b"', ":2: a string has the escape"),
        ('%YAML 1.1\n---\ndomain: \'a\\/b\' # "\\/"\nname: "\\\\/"\n---\n', None),
    ],
)
def test_yaml_that_upstream_cannot_parse_is_rejected(text, error, tmp_path):
    (path := tmp_path / "rules.yaml").write_text(text)
    for read in (read_ruleset, lambda path: rules.load_rules([path])):
        with pytest.raises(InputError, match=error) if error else nullcontext():
            assert read(path).domains


@pytest.mark.parametrize("layout", ["%s", "[%s]", '{"xds": {"resources": [%s]}}'])
def test_an_xds_config_is_read_as_rules(layout, tmp_path):
    descriptor = {"key": "k", "rateLimit": {"unit": "HOUR", "requestsPerUnit": 3}}
    (path := tmp_path / "dump.json").write_text(
        layout % json.dumps({"name": "n", "domain": "d", "descriptors": [descriptor]})
    )
    assert [str(rule.windows[0]) for rule in read_ruleset(path).rules] == ["3 per hour"]


RULES = "domain: {}\ndescriptors:\n- key: plan\n  rate_limit: {{unit: {}, requests_per_unit: 3}}\n"


def format_config_map(**files):
    data = "".join(f"  {name}: |\n{textwrap.indent(content, '    ')}" for name, content in files.items())
    return f"apiVersion: v1\nkind: ConfigMap\ndata:\n{data}"


def test_rules_are_read_from_config_maps(tmp_path):
    files = {"a": RULES.format("a", "hour"), "notes": "The domain and its descriptors: see a\n", "b": "domain: b\n"}
    (path := tmp_path / "all.yaml").write_text(f"kind: Service\n---\n{format_config_map(**files)}")
    assert list(read_ruleset(path).domains) == ["a", "b"]
    with pytest.raises(InputError, match="is a Kubernetes manifest"):
        rules.load_rules([path])


def test_an_error_in_a_config_map_has_the_manifest_line(tmp_path):
    (path := tmp_path / "map.yaml").write_text(format_config_map(a=RULES.format("a", "hours")))
    with pytest.raises(InputError, match=r"map.yaml:8: hours is not a known unit. Did you mean hour\?"):
        read_ruleset(path)


def test_a_manifest_without_rules_is_rejected(tmp_path):
    (path := tmp_path / "map.yaml").write_text(format_config_map(a="port: 80\n"))
    with pytest.raises(InputError, match="no ConfigMap"):
        read_ruleset(path)


def test_a_directory_is_read_without_hidden_files_and_backups(tmp_path):
    for name in ("a.yaml", "team/b", "..data/c.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(RULES.format(Path(name).stem, "hour"))
    (tmp_path / "c.yaml").symlink_to("..data/c.yaml")  # as Kubernetes mounts a ConfigMap
    (tmp_path / "loop").symlink_to(".")
    for name in ("a.yaml~", ".a.yaml.swp", "#a.yaml#", "a.yaml.bak", "a.yaml.orig"):
        (tmp_path / name).write_text("{")
    assert sorted(rules.load_rules([tmp_path]).domains) == ["a", "b", "c"]


def test_a_domain_in_two_files_requires_merge(tmp_path):
    (tmp_path / "1.yaml").write_text(RULES.format("a", "hour"))
    (tmp_path / "2.yaml").write_text(RULES.format("a", "hour").replace("plan", "user"))
    with pytest.raises(InputError, match=r"2.yaml:1: the domain a is already defined at .*1.yaml:1"):
        rules.load_rules([tmp_path])
    assert [rule.label for rule in rules.load_rules([tmp_path], merge=True).rules] == ["a.plan", "a.user"]
