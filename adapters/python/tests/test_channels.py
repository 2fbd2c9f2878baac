import asyncio
import itertools
import select

import pytest
import tidegate
from tidegate import Barrier, Gap, Input, Records


def test_channels_are_located_and_added_while_an_input_runs(link):
    input = Input(link.consumer.gate([("unknown", "first")]))
    input.keep_open(True)
    for name in ("first", "second"):
        out = link.producer.partition(name)
        out.write(0, name.encode())
        out.finish()
    input.locate(0, link.address)
    assert input.read_item() == [b"first"]
    assert input.add_channel((link.address, "second")) == 1
    input.keep_open(False)
    assert [(item.channel, item) for item in input if isinstance(item, Records)] == [(1, [b"second"])]


def test_a_failed_channel_is_replaced_where_it_stopped(link, tmp_path):
    out, gate = link.open()
    out.write(0, b"a")
    assert gate.read() == b"a"
    out.fail("lost")
    with pytest.raises(tidegate.ProducerFailedError):
        gate.read()
    with link.producer.partition("log", store=tmp_path) as log:
        log.write_many(0, [b"a", b"b"])
    with pytest.raises(tidegate.InvalidStateError):
        gate.replace_channel(0, (link.address, "log"), 0)
    gate.replace_channel(0, (link.address, "log"), gate.resume_position(0))
    assert list(gate) == [b"b"]


@pytest.mark.parametrize("channel", [("only an address",), "text", (None, "p", 0, None, "more")], ids=str)
def test_a_channel_of_the_wrong_shape_is_told_the_right_one(node, channel):
    with pytest.raises(TypeError, match="address, partition, subpartition"):
        node.gate([channel])


def test_subscribers_fail_or_skip_and_a_gap_stops_checkpoints_until_it_is_accepted(node):
    out = node.partition("p", shared=True, pool_bytes=1 << 20)
    out.write(0, b"first")
    failing, skipping = (node.gate([(None, "p", 0, "oldest")], when_behind=choice) for choice in ("fail", "skip"))
    assert failing.read() == skipping.read() == b"first"
    out.write_many(0, [bytes(1000)] * 20_000)
    out.flush()
    with pytest.raises(tidegate.FellBehindError):
        list(failing)
    input, count = Input(skipping), 0
    while not isinstance(item := input.read_item(), Gap):
        count += len(item)
    assert (item.channel, count + item.records) == (0, 20_000)
    out.emit(Barrier(1))
    assert "gap" in input.read_item().reason
    input.accept_gap(0)
    out.emit(Barrier(2))
    assert [input.read_item().barrier.id, input.read_item().id] == [2, 2]


def test_a_restarted_writer_appends_and_its_consumer_reconnects(tmp_path):
    address = f"shm://{tmp_path}/socket"
    with tidegate.Node() as consumer:
        gate = consumer.gate([(address, "log")], reconnect=True, backoff=(0.001, 0.01))
        with tidegate.Node(listen=address) as node:
            out = node.partition("log", store=tidegate.Store(tmp_path, append=True, keep_for=3600))
            out.write(0, b"a")
            out.emit(Barrier(1))
            assert [gate.read_item(), gate.read_item()] == [[b"a"], Barrier(1)]
            asyncio.run(node.stored("log").sync_async())
        assert gate.read_item() == tidegate.Reconnecting()
        with tidegate.Node(listen=address) as node:
            with node.partition("log", store=tidegate.Store(tmp_path, append_after_barrier=1)) as out:
                assert (out.append_point(0).records, out.append_point(0).barrier) == (1, 1)
                out.write(0, b"b")
            assert list(gate.items()) == [tidegate.Reconnected(), [b"b"], tidegate.End()]


def test_one_subpartition_ends_alone(link):
    out, gates = link.producer.partition("p", 3), [link.gate("p", sub) for sub in range(3)]
    out.finish_subpartition(0)
    out.fail_subpartition(1, "only this one")
    out.broadcast(b"to the rest")
    assert (list(gates[0]), gates[2].read()) == ([], b"to the rest")
    with pytest.raises(tidegate.ProducerFailedError, match="only this one"):
        gates[1].read()


def test_task_events_reach_a_thread_and_a_task(link):
    async def read_while_it_is_sent():
        reading = asyncio.ensure_future(out.read_task_event_async())
        await asyncio.sleep(0)
        gate.send_task_event(b"to all")
        return await reading

    out, gate = link.producer.partition("p", 2, task_events=True), link.gate("p", 1)
    with pytest.raises(tidegate.TimedOutError):
        out.read_task_event(timeout=0)
    gate.send_task_event(b"back", 0)
    assert out.read_task_event() == (1, b"back")
    assert asyncio.run(read_while_it_is_sent()) == (1, b"to all")


def test_a_wait_for_task_events_ends_with_the_node(node, background):
    wait = background(node.partition("p", task_events=True).read_task_event)
    node.shutdown()
    assert wait.result() is None


def test_task_events_that_nobody_reads_are_bounded_and_the_loss_is_told(node):
    out, gate = node.partition("p", task_events=True), node.gate([(None, "p")])
    sent = 0
    while sent < 1200:
        try:
            gate.send_task_event(b"%d" % sent)
            sent += 1
        except tidegate.FullError:
            pass
    assert [int(out.read_task_event()[1]) for _ in range(1024)] == list(range(1024))
    with pytest.raises(tidegate.LimitError, match="dropped"):
        out.read_task_event()


@pytest.mark.parametrize("reader", [lambda gate: gate, Input])
def test_select_waits_for_both_ends(link, reader):
    out, gate = link.open(pool_bytes=0)
    source, sent, received = reader(gate), 0, 0
    while received < 100:
        out.fileno()
        out.clear_readiness()
        with pytest.raises(tidegate.TimedOutError):
            while True:
                out.write(0, bytes(10_000), timeout=0)
                sent += 1
        if source in select.select([source, out], [], [])[0]:
            with pytest.raises(tidegate.TimedOutError):
                while True:
                    received += len(source.read_item(timeout=0))
    assert received <= sent


def test_a_consumer_that_never_comes_ends_the_waits_for_it(link):
    async def write_for_ever(out):
        while True:
            await out.write_async(0, bytes(10_000))

    with pytest.raises(tidegate.UnreachableError, match="consumer_timeout"):
        with link.producer.partition("finishes", consumer_timeout=0.05):
            pass
    with pytest.raises(tidegate.ProducerFailedError, match="consumer_timeout"):
        link.gate("finishes").read()
    with pytest.raises(tidegate.UnreachableError):
        link.producer.partition("writes", consumer_timeout=0.05).write_many(0, itertools.repeat(bytes(10_000)))
    with pytest.raises(tidegate.UnreachableError):
        asyncio.run(write_for_ever(link.producer.partition("task", consumer_timeout=0.05)))


def test_a_finish_can_be_aborted_or_held_until_it_is_acknowledged(link):
    link.producer.partition("aborted").finish().abort("too late")
    with pytest.raises(tidegate.ProducerFailedError, match="too late"):
        link.gate("aborted").read()

    finish, gate = link.producer.partition("p").finish(), link.gate("p", defer_acknowledgements=True)
    assert gate.read_item() == tidegate.End()
    with pytest.raises(tidegate.TimedOutError):
        finish.wait(timeout=0.01)
    gate.acknowledge()
    finish.wait()


def test_a_graceful_shutdown_names_the_partition_that_it_cuts_off(node):
    node.partition("unread").finish()
    with pytest.raises(tidegate.TimedOutError, match="unread"):
        asyncio.run(node.shutdown_async(0.01))
