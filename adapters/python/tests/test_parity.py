"""Fails when the library gains a setting, an error kind or an event that a binding lacks."""

import inspect
import re
from pathlib import Path

import pytest
import tidegate

ROOT = Path(__file__).parents[3]
LIBRARY = "".join(path.read_text() for crate in ("engine", "transport") for path in (ROOT / crate).glob("src/**/*.rs"))
HEADER = (ROOT / "adapters/c/tidegate.h").read_text()
SHARED = ROOT / "adapters/binding/src"

# The methods that are no option of that name, with what stands for each in Python and in C's header.
OTHERWISE = {
    "allow_user": ("allow_users", "allow_user"),
    "certificates": ("certificates", "chain_file"),
    "on_task_event": ("task_events", "task_events"),
    "channel": ("channels", "channels"),
    "unknown_channel": ("channels", "channels"),
    "starting_at": ("channels", "channels"),
    "restore": ("restore", "restore"),
}
# docs/python.md lists these.
RUST_ALONE = {"producer_state"}


def setters(builder):
    blocks = "".join(re.findall(rf"^impl {builder} {{.*?^}}", LIBRARY, re.S | re.M))
    names = re.findall(r"pub fn (\w+)(?:<[^(]*>)?\(\s*(?:mut )?self\b[^{]*-> Self\b", blocks)
    assert len(names) > 5
    return set(names) - RUST_ALONE


def variants(enum):
    [block] = re.findall(rf"^pub enum {enum}\b.*?^}}", LIBRARY, re.S | re.M)
    names = re.findall(r"^    ([A-Z]\w*)", block, re.M)
    assert names
    return names


@pytest.mark.parametrize(
    ("builder", "python", "c", "prefix"),
    [
        ("NodeBuilder", tidegate.Node, "tidegate_node_start", ""),
        ("PartitionBuilder", tidegate.Node.partition, "tidegate_partition_open", ""),
        ("Store", tidegate.Store, "tidegate_partition_open", "store_"),
        ("GateBuilder", tidegate.Node.gate, "tidegate_gate_open", ""),
        ("InputBuilder", tidegate.Input, "tidegate_input_open", ""),
    ],
)
def test_both_bindings_have_each_setting(builder, python, c, prefix):
    [comment] = re.findall(rf"((?:^//.*\n)+).* {c}\(", HEADER, re.M)
    options = re.findall(r'"(\w+)" =>', (SHARED / "settings.rs").read_text())
    for name in setters(builder):
        keyword, word = OTHERWISE.get(name, (name, prefix + name))
        assert name in OTHERWISE or word in options
        assert keyword in inspect.signature(python).parameters
        assert word in re.findall(r"\w+", comment)


@pytest.mark.parametrize("enum", ["CheckpointMode", "Driver", "Flush", "Wait", "WhenBehind"])
def test_both_bindings_have_each_choice(enum):
    settings = (SHARED / "settings.rs").read_text()
    assert [name for name in variants(enum) if f"{enum}::{name}" not in settings] == []


def test_both_bindings_have_each_error_kind():
    codes = (ROOT / "adapters/c/src/code.rs").read_text()
    for kind in variants("ErrorKind"):
        assert issubclass(getattr(tidegate, f"{kind}Error"), tidegate.Error)
        assert f"ErrorKind::{kind} =>" in codes


def test_both_bindings_have_each_event():
    source = (SHARED / "source.rs").read_text()
    for enum in ("Item", "InputEvent", "StageItem"):
        # An input's other events are those of a channel.
        assert [name for name in variants(enum) if f"{enum}::{name}" not in source + str(events("InputEvent"))] == []
    for binding, enum in (("python", "Event"), ("c", "Sent")):
        converter = (ROOT / "adapters" / binding / "src/event.rs").read_text()
        assert [name for name in events(enum) if f"Notice::Event({name}" not in converter] == []


def events(enum):
    return [f"{enum}::{name}" for name in variants("Event")]
