//! The command's TLS and compression, with the certificates that `docs/security.md` shows how to make.

use std::process::Command;

use crate::support::{run, spawn, start};

/// Runs the first shell block of that page in a new folder.
fn make_certificates() -> tempfile::TempDir {
    let page = include_str!("../../../docs/security.md");
    let script = page.split_once("```sh\nopenssl").and_then(|(_, rest)| rest.split_once("```")).unwrap().0;
    let folder = tempfile::tempdir().unwrap();
    spawn(Command::new("sh").args(["-ec", &format!("openssl{script}")]).current_dir(&folder)).end().ok();
    folder
}

#[test]
fn lines_travel_under_mutual_tls_and_openssl_gets_a_session() {
    let folder = make_certificates();
    let at = folder.path().display();
    let tls = format!("--tls-cert {at}/node.pem --tls-key {at}/node.key --tls-ca {at}/ca.pem");
    let lines = "a line that repeats\n".repeat(10_000);
    let sender = start(&format!("send --listen tcp://127.0.0.1:0 --compress lz4 {tls}")).fed(lines.clone());
    let address = sender.address();

    let client =
        format!("s_client -brief -verify_return_error -verify_ip 127.0.0.1 -connect {}", &address[6..]);
    let files = ["-cert", "node.pem", "-key", "node.key", "-CAfile", "ca.pem"];
    let session =
        spawn(Command::new("openssl").args(client.split(' ')).args(files).current_dir(&folder)).end();
    assert!(
        session.stderr.contains("TLSv1.3") && session.stderr.contains("Verification: OK"),
        "{}",
        session.stderr
    );

    run(&format!("recv {address}")).fails(1, "uses TLS");
    run(&format!("stat {address}")).fails(1, "uses TLS");
    assert_eq!(run(&format!("recv {address} --connections 2 {tls}")).text(), lines);
    sender.end().ok();
}

#[test]
fn keys_in_the_older_formats_and_an_authority_of_version_1_work() {
    let script = "
        openssl ecparam -name prime256v1 -genkey -out ca.key
        openssl req -new -key ca.key -subj /CN=old | openssl x509 -req -key ca.key -out ca.pem
        openssl ecparam -name secp384r1 -genkey -out sec1.key
        openssl genrsa -traditional -out pkcs1.key 2048
        echo subjectAltName=IP:127.0.0.1 > names
        for node in sec1 pkcs1; do
            openssl req -new -key $node.key -subj /CN=$node |
                openssl x509 -req -CA ca.pem -CAkey ca.key -extfile names -out $node.pem
        done";
    let folder = tempfile::tempdir().unwrap();
    spawn(Command::new("sh").args(["-ec", script]).current_dir(&folder)).end().ok();
    let at = folder.path().display();
    let tls = |node| format!("--tls-cert {at}/{node}.pem --tls-key {at}/{node}.key --tls-ca {at}/ca.pem");
    let sender = start(&format!("send --listen tcp://127.0.0.1:0 {}", tls("sec1"))).fed("one\n");
    assert_eq!(run(&format!("recv {} {}", sender.address(), tls("pkcs1"))).text(), "one\n");
    sender.end().ok();
}

#[test]
fn the_secret_alone_encrypts_and_half_a_setting_is_refused() {
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "a secret").unwrap();
    let secret = format!("--secret-file {}", key.path().display());
    for (sending, refused, cause, accepted) in [
        ("", "--no-encrypt", "uses TLS", "--encrypt"),
        ("--encrypt", "--no-encrypt", "uses TLS", ""),
        ("--no-encrypt", "", "does not use TLS", "--no-encrypt"),
    ] {
        let sender = start(&format!("send --listen tcp://127.0.0.1:0 {sending} {secret}")).fed("one\ntwo\n");
        let address = sender.address();
        run(&format!("recv {address} {refused} {secret}")).fails(1, cause);
        assert_eq!(run(&format!("{accepted} recv {address} {secret}")).text(), "one\ntwo\n");
        sender.end().ok();
    }

    run(&format!("--encrypt recv localhost:1 --no-encrypt {secret}")).fails(2, "--no-encrypt");
    run("recv localhost:1 --no-encrypt --tls-cert a --tls-key b --tls-ca c").fails(2, "--no-encrypt");
    run("recv localhost:1 --encrypt").fails(2, "--secret-file");
    run("recv localhost:1 --tls-cert node.pem").fails(2, "--tls-key");
}
