import subprocess
from pathlib import Path

import pytest
import tidegate


def certificate(folder, name):
    """A new authority, and a certificate from it for 127.0.0.1."""
    authority, authority_key, chain, key = (folder / f"{name}-{part}.pem" for part in ("ca", "ca-key", "chain", "key"))
    request = "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256".split()
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*request, "-subj", f"/CN={name}", "-out", authority, "-keyout", authority_key], check=True)
    signed = ["-CA", authority, "-CAkey", authority_key, "-out", chain, "-keyout", key]
    subprocess.run([*request, "-subj", "/CN=node", *leaf, *signed], check=True)
    return chain, key, authority


def exchange(serving, dialing):
    with tidegate.Node(listen="tcp://127.0.0.1:0", **serving) as producer, tidegate.Node(**dialing) as consumer:
        out = producer.partition("p")
        out.write(0, b"private")
        out.finish()
        return list(consumer.gate([(producer.addresses[0], "p", 0)]))


def test_a_secret_encrypts_and_keeps_others_out():
    settings = {"secret": "a secret of some length"}
    assert exchange(settings, settings) == [b"private"]
    for other in ({**settings, "secret": "another secret, as long"}, {**settings, "encrypt": False}):
        with pytest.raises(tidegate.DeniedError):
            exchange(settings, other)


@pytest.mark.parametrize(
    ("settings", "encrypted"), [({}, True), ({"encrypt": True}, True), ({"encrypt": False}, False)]
)
def test_a_secret_means_tls_unless_that_is_turned_off(settings, encrypted):
    with tidegate.Node(secret="a secret of some length", **settings) as node:
        assert node.metrics()["encrypted"] is encrypted


def test_certificates_admit_their_own_authority_and_can_be_rotated(tmp_path):
    ours, theirs = certificate(tmp_path, "ours"), certificate(tmp_path, "theirs")
    serving, dialing = ({"certificates": tidegate.Certificates(*files)} for files in (ours, theirs))
    with pytest.raises(tidegate.DeniedError, match="authority"):
        exchange(serving, dialing)
    dialing["certificates"].rotate(*(path.read_bytes() for path in ours))
    assert exchange(serving, dialing) == [b"private"]


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"listen": "no port"}, tidegate.InvalidAddressError, "no port"),
        ({"driver": "fast"}, ValueError, "driver must be one of"),
        ({"memory_budget_bytes": -1}, ValueError, "memory_budget_bytes"),
        ({"secret": Path("a key file")}, TypeError, "secret"),
        ({"io_threads": "two"}, TypeError, "io_threads"),
        ({"liveness_timeout": float("nan")}, ValueError, "liveness_timeout"),
    ],
)
def test_a_wrong_setting_is_named(settings, error, words):
    with pytest.raises(error, match=words):
        tidegate.Node(**settings)


def test_a_key_file_counts_as_the_command_reads_it():
    assert exchange({"secret": "a secret of some length"}, {"secret": "\ufeffa secret of some length\n"}) == [
        b"private"
    ]


def test_a_broken_renewal_keeps_the_old_files_with_a_warning(tmp_path, capfd):
    files = certificate(tmp_path, "ours")
    settings = {"certificates": tidegate.Certificates.from_files(*files)}
    files[0].write_bytes(files[0].read_bytes()[:100])
    assert exchange(settings, settings) == [b"private"]
    assert capfd.readouterr().err.count("the earlier certificates stay in force") == 1


def test_renewed_files_are_followed_and_the_name_to_check_can_be_given(tmp_path):
    ours, theirs = certificate(tmp_path, "ours"), certificate(tmp_path, "theirs")
    serving, dialing = ({"certificates": tidegate.Certificates.from_files(*files)} for files in (ours, theirs))
    for renewed, old in zip(ours, theirs, strict=True):
        old.write_bytes(renewed.read_bytes())
    assert exchange(serving, dialing) == [b"private"]
    with pytest.raises(tidegate.DeniedError, match="service.example"):
        exchange(serving, dialing | {"tls_name": "service.example"})
