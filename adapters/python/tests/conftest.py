import subprocess
import sys
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import tidegate


class Link:
    """A producer's node and a consumer's, joined by one transport."""

    def __init__(self, producer, consumer, address):
        self.producer, self.consumer, self.address = producer, consumer, address

    def gate(self, name, subpartition=0, **settings):
        return self.consumer.gate([(self.address, name, subpartition)], **settings)

    def open(self, name="data", **settings):
        return self.producer.partition(name, **settings), self.gate(name)


@pytest.fixture(params=["local", "shm", "tcp"])
def link(request):
    listen = {"local": (), "shm": f"shm://test-{uuid.uuid4().hex}", "tcp": "tcp://127.0.0.1:0"}[request.param]
    with tidegate.Node(listen=listen) as producer, tidegate.Node() as consumer:
        yield Link(producer, consumer, producer.addresses[0]) if listen else Link(producer, producer, None)


@pytest.fixture
def node():
    with tidegate.Node() as node:
        yield node


@pytest.fixture
def background():
    """Runs a call on another thread. A test that fails does not wait for it."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def spawn():
    """Starts a Python program with pipes for its output. It is killed at the end of the test."""
    children = []

    def start(code, *arguments):
        command = [sys.executable, "-u", "-c", textwrap.dedent(code), *arguments]
        children.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
