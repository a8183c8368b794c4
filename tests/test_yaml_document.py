import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ratelab import yaml_document
from ratelab.errors import InputError


def parse_node(text):
    (node,) = yaml_document.parse_documents(text, "f.yaml")
    return node


def test_scalars_keep_their_spelling_and_line():
    node = parse_node("a: yes\nb:\n  - 010\n  - '1.50'\n")
    assert node == {"a": "yes", "b": ["010", "1.50"]}
    assert [(item.where, item.plain) for item in node["b"]] == [("f.yaml:3", True), ("f.yaml:4", False)]


def test_dump_preserves_scalar_spelling():
    assert (
        yaml_document.dump_yaml(parse_node("{a: yes, b: 010, c: '3', d: 1.50}")) == 'a: yes\nb: 010\nc: "3"\nd: 1.50\n'
    )


@settings(derandomize=True, deadline=None)
@example("\x85")
@given(st.recursive(st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text("abc: #"), inner), max_leaves=8))
def test_dump_and_parse_round_trip(value):
    assert parse_node(yaml_document.dump_yaml(parse_node(yaml_document.dump_yaml({"value": value})))) == {
        "value": value
    }


def test_explicit_keys_override_merged_keys():
    assert parse_node("a: &a {x: 1, y: 1}\nb: {<<: *a, y: 2}")["b"] == {"x": "1", "y": "2"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(encoding, tmp_path):
    (path := tmp_path / "f.yaml").write_bytes("a: zoë\r\n".encode(encoding))
    assert yaml_document.read_documents(path) == [{"a": "zoë"}]


def build_exponential_aliases():
    return "a0: &a0 x\n" + "".join(f"a{depth + 1}: &a{depth + 1} [{f'*a{depth}, ' * 10}]\n" for depth in range(9))


def build_nested_aliases():
    return "a0: &a0 x\n" + "".join(f"a{depth + 1}: &a{depth + 1} [*a{depth}]\n" for depth in range(100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "f.yaml:2: a is given twice"),
        ("a:\n\t- b", "f.yaml:2: YAML syntax"),
        ("a: *b", "names no earlier anchor"),
        ("a: &a [*a]", "names no earlier anchor"),
        ("a: &a {x: 1}\nb: {x: 2, <<: *a}", "f.yaml:2: << comes after x"),
        ("{[a]: b}", "a key is not plain text"),
        (b"a: \xe9t\xe9", "Save it as UTF-8"),
        ("[" * 100 + "]" * 100, "nested more than 64"),
        (build_nested_aliases(), "nested more than 64"),
        (build_exponential_aliases(), "more than 1,000,000 values"),
        ("#" * (yaml_document.MAX_BYTES + 1), "larger than 8 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_their_cause(text, message):
    with pytest.raises(InputError, match=message):
        yaml_document.parse_documents(text, "f.yaml")


def test_a_deep_branch_does_not_count_against_a_later_anchor():
    assert parse_node(f"a: {'[' * 60}{']' * 60}\nb: &b x\nc: {'[' * 10}*b{']' * 10}")["b"] == "x"


def test_suggest_alternative():
    assert yaml_document.suggest_alternative("path", ["PATH", "user"]) == "Did you mean PATH?"
    assert yaml_document.suggest_alternative("x", ["one", "two"]) == "Use one of: one, two."
    assert yaml_document.suggest_alternative("x", map(str, range(1000))).endswith("19 and more.")
