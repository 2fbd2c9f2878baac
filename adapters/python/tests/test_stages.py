import asyncio
import collections

import numpy as np
import pyarrow as pa
import pytest
import tidegate
from tidegate import Barrier, Completed, Input, Records, Snapshot, Stage, Timer, Watermark


def records(items):
    return [record for item in items if isinstance(item, Records) for record in item]


@pytest.mark.parametrize("reader", [lambda gate: gate, Input, lambda gate: Stage(Input(gate))])
@pytest.mark.parametrize(
    ("form", "write", "sent", "plain"),
    [
        ("view", "write", b"ab", bytes),
        ("array", "write_array", np.eye(2), np.ndarray.tolist),
        ("object", "write_object", {"a": 1}, dict),
        ("arrow", "write_arrow", pa.record_batch({"n": [1]}), pa.record_batch),
    ],
)
def test_each_form_comes_with_its_channel_between_the_events(node, reader, form, write, sent, plain):
    node.partition("empty").finish()
    out = node.partition("p")
    getattr(out, write)(0, sent)
    out.emit(tidegate.UserEvent(b"between"))
    getattr(out, write)(0, sent)
    out.finish()
    items = [item for item in reader(node.gate([(None, "empty"), (None, "p")])).items(form) if item.channel == 1]
    assert [type(item) for item in items] == [Records, tidegate.UserEvent, Records, tidegate.End]
    assert list(map(plain, records(items))) == [plain(sent)] * 2


def test_a_record_that_is_no_batch_does_not_finish_an_inputs_channel(node):
    out, input = node.partition("p"), Input(node.gate([(None, "p")]))
    out.write(0, b"plain bytes")
    out.write_arrow(0, pa.table({"n": [1]}))
    with pytest.raises(tidegate.CodecError):
        input.read_item(form="arrow")
    assert len(input.read_item(form="arrow")[0]) == 1


def test_a_stage_passes_time_barriers_and_the_end_on(link, background):
    with link.producer.partition("words") as source:
        source.write(0, b"tide")
        source.emit(Watermark(5))
        source.emit(Barrier(1))
        sink = background(lambda: list(link.consumer.gate([(None, "loud")]).items()))
        with link.consumer.partition("loud") as out, Stage(Input(link.gate("words")), [out]) as stage:
            stage.set_timer(0)
            assert stage.read_item() == Timer()
            for item in stage:
                if isinstance(item, Records):
                    out.write_keyed(item[0], item[0].upper())
                    stage.outputs[0].write_with(0, 1, lambda view: view.__setitem__(0, ord("!")))
                elif isinstance(item, Completed):
                    assert stage.watermark == stage.channel_watermark(0) == 5
                    source.finish()
    items = sink.result()
    assert records(items) == [b"TIDE", b"!"]
    assert [item for item in items if not isinstance(item, Records)][:2] == [Watermark(5), Barrier(1)]


def test_a_stage_checkpoints_behind_a_stalled_output_and_restores_its_queue(node):
    def start(attempt, **restore):
        source, out = node.partition(f"in-{attempt}"), node.partition(f"out-{attempt}", pool_bytes=0)
        input = Input(node.gate([(None, f"in-{attempt}")]), mode="unaligned", consumers=1, **restore)
        return source, out, Stage(input, [out])

    written = [b"%1000d" % number for number in range(2000)]
    source, out, stage = start(1)
    out.write_many(0, written)
    source.emit(Barrier(1))
    assert stage.read_item() == Snapshot(Barrier(1))
    state, sink = stage.read_item().state, node.gate([(None, "out-1")])

    async def read_to_the_barrier():
        sending, before = asyncio.ensure_future(stage.read_item_async()), []
        while (item := await sink.read_item_async()) != Barrier(1):
            before += item
        sending.cancel()
        return before

    async def restart():
        source, _, stage = start(2, restore=state)
        source.finish()
        after = asyncio.ensure_future(collect(node.gate([(None, "out-2")])))
        await collect(stage)
        return await after

    async def collect(reader):
        return records([item async for item in reader.items_async()])

    before, after = asyncio.run(read_to_the_barrier()), asyncio.run(restart())
    assert after and before + after == written


@pytest.mark.parametrize("mode", ["exactly_once", "unaligned"])
def test_an_arrow_stage_that_crashes_after_any_checkpoint_writes_each_row_once(tmp_path, mode):
    def run(state, crash_after):
        with tidegate.Node() as node:
            node.serve(tmp_path / "in")
            input = Input(node.gate([(None, "in")]), mode=mode, consumers=1, restore=state)
            out = node.partition("out", 3, store=tmp_path / "out", open=False)
            for item in Stage(input, [out]).items("arrow"):
                if isinstance(item, Records):
                    out.write_arrow_keyed(item[0], "city")
                elif isinstance(item, Completed) and item.id == crash_after:
                    out.write_arrow_keyed(pa.table({"city": ["taken back"], "n": [-1]}), "city")
                    node.stored("out").sync()
                    return item.state
            return pa.table(node.gate((None, "out", sub) for sub in range(3)).arrow())

    with tidegate.Node() as node, node.partition("in", store=tmp_path / "in") as source:
        for id in range(1, 5):
            source.write_arrow(0, pa.table({"city": ["Oslo", "Lima", f"city {id}"], "n": range(3 * id, 3 * id + 3)}))
            source.emit(Barrier(id))
    state = None
    for id in range(1, 4):
        state = run(state, id)
    assert tidegate.describe_state(state)["checkpoint_id"] == 3
    assert sorted(run(state, None)["n"].to_pylist()) == list(range(3, 15))


def test_a_stage_refuses_what_it_cannot_take_and_leaves_it_usable(node):
    source, out, planned = node.partition("in"), node.partition("out"), node.partition("later", open=False)
    input = Input(node.gate([(None, "in")]))
    for outputs, words in [([out, out], "twice"), ([out, planned], "open=False")]:
        with pytest.raises(tidegate.InvalidArgumentError, match=words):
            Stage(input, outputs)
    with pytest.raises(tidegate.InvalidArgumentError, match="not open"):
        planned.write(0, b"")
    source.write(0, b"read")
    assert input.read_item() == [b"read"]
    with pytest.raises(tidegate.InvalidArgumentError, match="used"):
        Stage(input, [out])
    stage = Stage(Input(node.gate([("unknown", "in")])), [out])
    with pytest.raises(tidegate.InvalidArgumentError, match="Stage"):
        out.finish()
    with pytest.raises(tidegate.RecordTooLargeError):
        out.write_with(0, 1 << 63, print)
    sink = node.gate([(None, "out")])
    stage.close()
    with pytest.raises(tidegate.ProducerFailedError):
        sink.read()


def test_a_refused_stage_is_not_hidden_by_the_block_of_its_output(node, tmp_path):
    source, input = node.partition("in"), Input(node.gate([(None, "in")]))
    source.emit(Barrier(1))
    state = next(item.state for item in input if isinstance(item, Completed))
    with node.partition("out", store=tmp_path) as out:
        out.write(0, b"not before barrier 1")
    node.stored("out").close()
    with pytest.raises(tidegate.InvalidStateError, match="log goes on"):
        with node.partition("out", store=tidegate.Store(tmp_path, append=True)) as out:
            Stage(Input(node.gate([("unknown", "in")]), restore=state), [out])


def states_with_records_in_flight(node, words):
    out = node.partition("words", 2, key_groups=128)
    inputs = [Input(node.gate([(None, "words", sub)]), mode="unaligned", consumers=2) for sub in range(2)]
    for input in inputs:
        input.hold_records(True)
    for word in words:
        out.write_keyed(word, word)
    out.emit(Barrier(1))
    return [next(item.state for item in input if isinstance(item, Completed)) for input in inputs]


WORDS = [b"word %d" % number for number in range(50)]


def test_redistribute_gives_each_record_in_flight_to_its_new_owner(node):
    states, groups = states_with_records_in_flight(node, WORDS), tidegate.KeyGroups(3, 128)
    with pytest.raises(ZeroDivisionError):
        tidegate.redistribute(states, 3, lambda record: 1 // 0)
    with pytest.raises(tidegate.InvalidStateError):
        tidegate.redistribute(states[:1], 3, lambda record: 0)
    to_all = tidegate.redistribute(states, 2, lambda record: [(new, tidegate.Place(channel=0)) for new in range(2)])
    assert [tidegate.describe_state(state)["records"] for state in to_all] == [50, 50]

    node.partition("again", 3, key_groups=128).finish()
    for owner, state in enumerate(tidegate.redistribute(states, 3, lambda record: groups.subpartition(record.data))):
        restored = records(Input(node.gate([(None, "again", owner)]), consumers=3, restore=state))
        assert sorted(restored) == sorted(word for word in WORDS if groups.group(word) in groups.owned_by(owner))


def test_rescale_moves_whole_channels(node):
    [state] = tidegate.rescale(states_with_records_in_flight(node, WORDS), 1)
    with tidegate.Node() as restarted:
        restarted.partition("words", 2, key_groups=128).finish()
        input = Input(restarted.gate((None, "words", sub) for sub in range(2)), consumers=1, restore=state)
        assert collections.Counter(records(input)) == collections.Counter(WORDS)
