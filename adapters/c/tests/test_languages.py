"""Keyed records and barriers go from C through a Rust stage to Python."""

import contextlib
import subprocess
from pathlib import Path

import tidegate

HERE = Path(__file__).parent


@contextlib.contextmanager
def running(*command):
    """Yields the words of the program's first line, and checks that it ends well."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=HERE) as child:
        try:
            yield child.stdout.readline().split()
            assert child.wait() == 0
        finally:
            child.kill()


def test_every_key_reaches_its_owner_between_the_right_barriers(build, new_address):
    stage = "cargo run --locked -q -p tidegate-c --example stage --".split()
    with (
        running(build(HERE / "source.c"), new_address()) as (source_address, *owners),
        running(*stage, source_address, new_address()) as (stage_address,),
        tidegate.Node() as node,
    ):
        like_source, like_stage = node.partition("two", 2), node.partition("three", 3)
        assert list(map(int, owners)) == [like_source.subpartition_of(key) for key in ("Zürich", b"gate")]
        keys, checkpoints = [], []
        for item in tidegate.Input(node.gate((stage_address, "stage", index) for index in range(3))):
            if isinstance(item, tidegate.Records):
                run = [int.from_bytes(record, "little", signed=True) for record in item]
                assert {like_stage.subpartition_of(key) for key in run} == {item.channel}
                keys += run
            elif isinstance(item, tidegate.Snapshot):
                assert sorted(keys) == list(range(-2500, item.barrier.timestamp))
            elif isinstance(item, tidegate.Completed):
                checkpoints.append(item.id)
        assert (len(keys), checkpoints) == (5000, [1, 2, 3, 4, 5])
