"""The network that the sides run on: a loopback of their own, limited links and delayed ones, all under cubic."""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from . import install

NEAR_HOST, FAR_HOST = "10.77.0.1", "10.77.0.2"
LINK_BYTES_PER_SECOND = 1e9 / 8
# A flow's queue is chosen by these bits of its destination port. Linux gives even ports to `connect`.
FLOW_PORT_MASK = 0x1FE
# Large packets keep the relay's share of the CPUs small.
DELAYED_MTU = 65000
# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR, TUN_F_CSUM = 0x1, 0x1000, 0x4000, 0x1


def isolated(command: list[str]) -> list[str]:
    """The command, in new network and mount namespaces, and a process namespace that ends with it."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child", *command]


def _run(command: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, *command.split()], check=True)


def prepare() -> None:
    """Sets up the new namespaces. What a peer leaves in /dev/shm goes with them."""
    if os.getpid() != 1:
        raise SystemExit("this is not a namespace of the comparison: start it with benches/compare/run")
    _run("mount -t tmpfs compare /dev/shm")
    _run("ip link set lo up")
    _run("ip route replace local 127.0.0.1 dev lo table local congctl cubic")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        with server.accept()[0] as accepted:
            for end in (client, accepted):
                if not end.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"cubic"):
                    raise SystemExit("loopback does not run cubic: try `modprobe tcp_cubic`")


@contextlib.contextmanager
def _far_namespace() -> Iterator[tuple[int, str]]:
    """A second network namespace: the process that holds it, and its path."""
    hold = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        yield holder.pid, f"/proc/{holder.pid}/ns/net"


def _join(namespace: str, *commands: str) -> None:
    """Brings up the devices `near` and `far`, and runs `commands` for each, with its name in place of {}."""
    for device, host, prefix in (("near", NEAR_HOST, []), ("far", FAR_HOST, entering(namespace))):
        _run("ip link set lo up", prefix)
        _run(f"ip address add {host}/24 dev {device} noprefixroute", prefix)
        _run(f"ip link set {device} up", prefix)
        _run(f"ip route add 10.77.0.0/24 dev {device} congctl cubic", prefix)
        for command in commands:
            _run(command.format(device), prefix)


@contextlib.contextmanager
def _veth_link(*commands: str) -> Iterator[str]:
    """A second namespace behind a veth pair, set up as `_join` does. Yields the namespace's path."""
    with _far_namespace() as (pid, namespace):
        _run(f"ip link add name near type veth peer name far netns {pid}")
        _join(namespace, *commands)
        try:
            yield namespace
        finally:
            _run("ip link delete near")


def limited_link() -> contextlib.AbstractContextManager[str]:
    """A link of 1 Gbit/s each way."""
    return _veth_link("tc qdisc add dev {} root tbf rate 1gbit burst 256kb latency 2ms")


@contextlib.contextmanager
def flow_limited_link() -> Iterator[str]:
    """A link on which each flow from the far end has 1 Gbit/s of its own."""
    script = ["qdisc add dev far root handle 1: htb"]
    for number, port in enumerate(range(0, FLOW_PORT_MASK + 1, 2), 1):
        script += [
            f"class add dev far parent 1: classid 1:{number:x} htb rate 1gbit burst 256kb cburst 256kb quantum 65536",
            f"filter add dev far parent 1: protocol ip prio 1 u32 match ip dport {port} {FLOW_PORT_MASK:#x} "
            f"flowid 1:{number:x}",
        ]
    with _veth_link() as namespace:
        subprocess.run(
            [*entering(namespace), "tc", "-batch", "-"], input="\n".join([*script, ""]), text=True, check=True
        )
        yield namespace


def _tun(name: str) -> BinaryIO:
    """A device that lasts until the file is closed. As on loopback, no checksums are computed."""
    device = open(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM)
    return device


@contextlib.contextmanager
def delayed_link(round_trip_ms: int) -> Iterator[str]:
    """A second namespace behind two tun devices, with the relay between them. Yields the namespace's path."""
    with _far_namespace() as (pid, namespace), _tun("near") as near, _tun("far") as far:
        _run(f"ip link set far netns {pid}")
        _join(namespace, f"ip link set {{}} mtu {DELAYED_MTU} txqueuelen 10000")
        with subprocess.Popen([install.RELAY, str(round_trip_ms)], stdin=near, stdout=far) as relay:
            try:
                yield namespace
            finally:
                relay.kill()


def link(transport: str, round_trip_ms: int) -> contextlib.AbstractContextManager[str | None]:
    """The link of a case. Yields the path of the far namespace, if there is one."""
    if round_trip_ms:
        return delayed_link(round_trip_ms)
    if transport == "flows":
        return flow_limited_link()
    return limited_link() if transport == "link" else contextlib.nullcontext()


def entering(namespace: str) -> list[str]:
    """The prefix that runs a command in that network namespace."""
    return ["nsenter", f"--net={namespace}"]
