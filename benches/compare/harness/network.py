"""The network that the sides run on: a loopback of their own, and a limited link, both under cubic."""

import contextlib
import os
import socket
import subprocess

NEAR_HOST, FAR_HOST = "10.77.0.1", "10.77.0.2"
LINK_BYTES_PER_SECOND = 1e9 / 8


def isolated(command):
    """The command, in new network and mount namespaces, and a process namespace that ends with it."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child", *command]


def _run(command, prefix=()):
    subprocess.run([*prefix, *command.split()], check=True)


def prepare():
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
def limited_link():
    """A second namespace behind a veth pair of 1 Gbit/s each way. Yields the namespace's path."""
    hold = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        namespace = f"/proc/{holder.pid}/ns/net"
        _run(f"ip link add name near type veth peer name far netns {holder.pid}")
        for device, host, prefix in (("near", NEAR_HOST, []), ("far", FAR_HOST, entering(namespace))):
            _run("ip link set lo up", prefix)
            _run(f"ip address add {host}/24 dev {device} noprefixroute", prefix)
            _run(f"ip link set {device} up", prefix)
            _run(f"ip route add 10.77.0.0/24 dev {device} congctl cubic", prefix)
            _run(f"tc qdisc add dev {device} root tbf rate 1gbit burst 256kb latency 2ms", prefix)
        try:
            yield namespace
        finally:
            _run("ip link delete near")


def entering(namespace):
    """The prefix that runs a command in that network namespace."""
    return ["nsenter", f"--net={namespace}"]
