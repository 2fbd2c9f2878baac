"""Threads, signals, forks and the interpreter's exit."""

import signal
import sys
import threading

import pytest
import tidegate

WAITS = {
    "read": "gate.read()",
    "list": "list(gate)",
    "input": "tidegate.Input(gate).read_item()",
    "write": "out.write_many(0, itertools.repeat(bytes(1000)))",
    "large write": "out.write(0, bytes(50 << 20))",
    "finish": "out.finish().wait()",
    "arrow": "gate.arrow().__arrow_c_stream__()",
}
PRELUDE = """
import asyncio, itertools, os, signal, sys, threading, tidegate
node = tidegate.Node()
out, silent = node.partition("unread"), node.partition("silent")
gate = node.gate([(None, "silent", 0)])
"""


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_every_wait(spawn, wait):
    # With so long a switch interval, the second thread can run only once the call has released the GIL.
    child = spawn(f"""{PRELUDE}
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.setswitchinterval(1000)
waiting = threading.Event()
threading.Thread(target=lambda: (waiting.wait(), os.kill(os.getpid(), signal.SIGINT))).start()
waiting.set()
{wait}""")
    assert child.communicate()[1].endswith("KeyboardInterrupt\n")
    assert child.returncode == -signal.SIGINT


def test_ctrl_c_ends_a_task_that_waits(spawn):
    # The loop sends the signal once the task waits. A thread could send it while asyncio is still starting.
    child = spawn(f"""{PRELUDE}
signal.signal(signal.SIGINT, signal.default_int_handler)
async def read():
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
    await gate.read_async()
asyncio.run(read())""")
    assert child.communicate()[1].endswith("KeyboardInterrupt\n")
    assert child.returncode == -signal.SIGINT


@pytest.mark.parametrize("wait", [*WAITS.values(), "asyncio.run(gate.read_async())"], ids=[*WAITS, "task"])
def test_the_interpreter_exits_quietly_while_a_daemon_thread_waits(spawn, wait):
    child = spawn(f"""{PRELUDE}
sys.setswitchinterval(1000)
threading.Thread(target=lambda: {wait}, daemon=True).start()""")
    assert (child.communicate()[1], child.returncode) == ("", 0)


def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone(spawn):
    child = spawn(f"""{PRELUDE}
silent.write(0, b"before")
if os.fork() == 0:
    for call in (lambda: silent.write(0, b"child"), gate.read, lambda: node.partition("new")):
        try:
            call()
        except tidegate.ForkedError:
            print("forked")
    with tidegate.Node() as own:
        own.partition("p").finish()
        print(list(own.gate([(None, "p", 0)])))
    sys.exit()
print(os.wait()[1])
silent.write(0, b"after")
silent.finish()
print(list(gate))""")
    assert child.communicate()[0].splitlines() == ["forked"] * 3 + ["[]", "0", "[b'before', b'after']"]


def test_the_package_imports_neither_numpy_nor_pyarrow(spawn):
    child = spawn(f"{PRELUDE}out.write(0, b'')\nprint({{'numpy', 'pyarrow'}} & set(sys.modules))")
    assert child.communicate()[0] == "set()\n"


@pytest.fixture
def no_preemption():
    """Another thread now runs only when this one releases the GIL."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    yield
    sys.setswitchinterval(interval)


def test_a_second_thread_in_one_gate_raises_and_the_first_goes_on(node, no_preemption):
    out, gate = node.partition("p"), node.gate([(None, "p", 0)])
    received = []
    reader = threading.Thread(target=lambda: received.append(gate.read()))
    reader.start()
    with pytest.raises(tidegate.ConcurrentUseError):
        gate.read(timeout=0)
    out.write(0, b"for the first")
    reader.join()
    assert received == [b"for the first"]


def test_calls_that_do_not_wait_keep_the_gil(node, no_preemption):
    out, gate = node.partition("p", flush="every_record"), node.gate([(None, "p", 0)])
    out.write(0, b"opens the channel")
    gate.read()
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    go.set()
    for _ in range(50_000):
        out.write(0, b"x")
        assert gate.read() == b"x"
    assert not ran
    other.join()
