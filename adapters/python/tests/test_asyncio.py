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
