import asyncio
import contextlib
import threading

import pyarrow as pa
import pytest
import tidegate


def test_many_tasks_wait_on_no_thread_of_their_own(link):
    async def consume(sub):
        return [record async for record in link.gate("p", sub)]

    async def main():
        readers = asyncio.gather(*map(consume, range(20)))
        async with link.producer.partition("p", 20) as out:
            for number in range(200):
                await out.write_async(number % 20, bytes([number]))
                await asyncio.sleep(0)
            assert threading.active_count() == threads
        return await readers

    threads = threading.active_count()
    assert asyncio.run(main()) == [[bytes([number]) for number in range(sub, 200, 20)] for sub in range(20)]


@pytest.mark.parametrize("size", [100, 3 << 20])
def test_cancelled_reads_and_writes_lose_and_repeat_nothing(link, size):
    async def impatiently(call):
        """Cancels the call after one turn of the loop, then after two, and so on, until it completes."""
        for turns in range(1, 1 << 30):
            task = asyncio.ensure_future(call())
            for _ in range(turns * turns):
                await asyncio.sleep(0)
                if task.done():
                    break
            cancelled.append(task.cancel())
            with contextlib.suppress(asyncio.CancelledError):
                return await task

    async def produce():
        for record in records:
            await impatiently(lambda record=record: out.write_async(0, record))
        await out.finish().wait_async()

    async def main():
        producer = asyncio.ensure_future(produce())
        for record in [*records, None]:
            assert await impatiently(gate.read_async) == record
        await producer

    records, cancelled = [bytes([number]) * size for number in range(10)], []
    out, gate = link.open(pool_bytes=1 << 20)
    asyncio.run(main())
    assert any(cancelled)


def test_a_task_at_a_stalled_subpartition_holds_up_no_other(link):
    async def flood():
        while True:
            await out.write_async(0, bytes(1000))

    async def main():
        with pytest.raises(TimeoutError):
            while True:
                await out.write_async(0, bytes(1000), timeout=0.05)
        stalled = asyncio.ensure_future(flood())
        for number in range(100):
            await out.write_async(1, bytes([number]))
            assert await gate.read_async() == bytes([number])
        assert stalled.cancel()

    out, gate = link.producer.partition("p", 2, pool_bytes=1 << 20), link.gate("p", 1)
    asyncio.run(main())


def test_arrow_events_and_inputs_have_async_forms(link):
    async def main():
        (batches, batch_gate), (events, event_gate) = link.open("batches"), link.open("events")
        await batches.write_arrow_async(0, pa.table({"n": [1, 2]}))
        assert pa.record_batch(await batch_gate.read_arrow_async()).to_pydict() == {"n": [1, 2]}
        await events.emit_async(tidegate.Barrier(3))
        events.finish()
        assert tidegate.Snapshot(tidegate.Barrier(3)) in [item async for item in tidegate.Input(event_gate)]

    asyncio.run(main())


def test_records_in_parts_hold_up_only_their_own_subpartitions(link):
    async def main():
        stalled = asyncio.ensure_future(out.write_async(0, large[0]))
        await asyncio.sleep(0)
        behind = asyncio.ensure_future(out.write_async(0, b"behind"))
        out.write(1, b"blocking")
        with pytest.raises(tidegate.ConcurrentUseError):
            out.write(0, b"would cut it off")
        beside = asyncio.ensure_future(out.write_async(1, large[1]))
        assert [await gates[1].read_async() for _ in range(2)] == [b"blocking", large[1]]
        assert not stalled.done()
        assert [await gates[0].read_async() for _ in range(2)] == [large[0], b"behind"]
        await asyncio.gather(stalled, behind, beside)

    large = [bytes(range(251)) * 67_000, bytes(range(241)) * 70_000]
    out, gates = link.producer.partition("p", 2, pool_bytes=1 << 20), [link.gate("p", sub) for sub in range(2)]
    asyncio.run(main())


def test_an_exception_fails_the_partition_under_a_record_in_parts(link):
    async def main():
        with pytest.raises(KeyError):
            async with out:
                await out.write_async(0, b"opens the channel")
                assert await gate.read_async() == b"opens the channel"
                stalled = asyncio.ensure_future(out.write_async(0, bytes(16 << 20)))
                await asyncio.sleep(0)
                raise KeyError("the cause")
        with pytest.raises(tidegate.ProducerFailedError, match="the cause"):
            await gate.read_async()
        with pytest.raises(tidegate.InvalidArgumentError, match="failed"):
            await stalled

    out, gate = link.open(pool_bytes=1 << 20)
    asyncio.run(main())


def test_the_other_writes_wait_for_room_as_tasks(link):
    def fill(view):
        view[:] = b"f" * len(view)

    async def produce():
        await out.write_many_async(0, [bytes(50_000)] * 100)
        for size in sizes:
            await out.write_with_async(0, size, fill)
        await out.wait_for_room_async(0)
        await out.write_gather_async(0, [b"ti", b"de"])
        await out.write_keyed_async("key", b"gate")
        await out.finish().wait_async()

    async def main():
        producer = asyncio.ensure_future(produce())
        records = [record async for record in gate]
        await producer
        return records

    sizes = [50_000] * 100 + [100_000]
    out, gate = link.open(pool_bytes=1 << 20)
    assert asyncio.run(main()) == [bytes(50_000)] * 100 + [b"f" * size for size in sizes] + [b"tide", b"gate"]
