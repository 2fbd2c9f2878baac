//! The command's TLS and compression, with the certificates that `docs/security.md` shows how to make.

use std::process::Command;

use crate::support::{run, shell, spawn, start};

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

fn in_folder(folder: &tempfile::TempDir, script: &str) {
    spawn(Command::new("sh").args(["-ec", script]).current_dir(folder)).end().ok();
}

fn options(folder: &tempfile::TempDir, [chain, key, ca]: [&str; 3]) -> String {
    let at = folder.path().display();
    format!("--tls-cert {at}/{chain} --tls-key {at}/{key} --tls-ca {at}/{ca}")
}

const USUAL: [&str; 3] = ["node.pem", "node.key", "ca.pem"];

#[test]
fn renewed_files_are_picked_up_and_broken_ones_leave_the_old_in_force() {
    let (old, new, volume) = (make_certificates(), make_certificates(), tempfile::tempdir().unwrap());
    // A Kubernetes volume changes all its files at once, by a link to their folder.
    let switch = |to: &tempfile::TempDir| in_folder(&volume, &format!("ln -sfn {:?} data", to.path()));
    switch(&old);
    let files = options(&volume, ["data/node.pem", "data/node.key", "data/ca.pem"]);
    let sender = start(&format!("send --listen tcp://127.0.0.1:0 {files}"));
    let address = sender.address();
    let look = |folder| run(&format!("stat {address} {}", options(folder, USUAL)));
    look(&old).ok();

    let changing = tempfile::tempdir().unwrap();
    switch(&changing);
    let (from, before) = (new.path(), old.path());
    for step in [
        "true".into(),
        format!("cp {before:?}/* .; cp {from:?}/node.pem ."),
        format!("cp {from:?}/node.key .; head -c 300 {from:?}/ca.pem >> ca.pem"),
    ] {
        in_folder(&changing, &step);
        look(&old).ok();
        look(&new).fails(1, "not signed by an authority");
    }
    switch(&new);
    look(&old).fails(1, "not signed by an authority");
    let receiver = start(&format!("recv {address} {}", options(&new, USUAL)));
    let log = sender.fed("one\n").end().stderr;
    assert_eq!(receiver.end().text(), "one\n");
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("stay in force")));
    assert_eq!(warnings.len(), 3, "{log}");
    for (warning, cause) in warnings.iter().zip(["No such file", "does not belong", "cut short"]) {
        assert!(warning.contains(cause), "{warning}");
    }
}

#[test]
fn another_name_can_be_checked_and_a_key_can_come_through_a_pipe() {
    let folder = make_certificates();
    let (tls, at) = (options(&folder, USUAL), folder.path().display());
    let sender = start(&format!("send --listen tcp://127.0.0.2:0 {tls}")).fed("one\n");
    let address = sender.address();
    run(&format!("recv {address} {tls}")).fails(1, "--tls-name");
    run(&format!("recv {address} {tls} --tls-name web2")).fails(1, "wrong name");
    run(&format!("recv {address} --tls-name web1")).fails(2, "--tls-cert");
    let piped = format!("--tls-cert {at}/node.pem --tls-key <(cat {at}/node.key) --tls-ca {at}/ca.pem");
    assert_eq!(shell(&format!("$0 recv {address} {piped} --tls-name web1")).end().text(), "one\n");
    sender.end().ok();
}

#[test]
fn what_openssl_makes_is_used_or_refused_with_what_to_do() {
    let (folder, other) = (make_certificates(), make_certificates());
    let script = format!(
        "openssl req -new -key node.key -subj /CN=web1 -out request.pem
         openssl x509 -req -in request.pem -CA ca.pem -CAkey ca.key -outform DER -out node.der
         openssl x509 -in ca.pem -trustout -addtrust serverAuth -out trusted.pem
         openssl ec -in node.key -aes128 -passout pass:word -out old.key
         openssl pkey -in node.key -aes128 -passout pass:word -out new.key
         openssl ecparam -name secp256k1 -genkey -out k1.key
         echo subjectAltName=IP:127.0.0.1 > names
         openssl x509 -req -in request.pem -CA ca.pem -CAkey ca.key -extfile names -sha1 -out sha1.pem
         printf 'friendlyName: M\\374ller\\n%s' \"$(cat {:?}/ca.pem)\" | cat - ca.pem > joined.pem",
        other.path()
    );
    in_folder(&folder, &script);
    for (files, advice) in [
        (["ca.pem", "ca.key", "ca.pem"], "basicConstraints=CA:FALSE"),
        (["node.pem", "old.key", "ca.pem"], "openssl pkey"),
        (["node.pem", "new.key", "ca.pem"], "openssl pkey"),
        (["node.pem", "k1.key", "ca.pem"], "P-256"),
        (["node.der", "node.key", "ca.pem"], "convert DER"),
        (["request.pem", "node.key", "ca.pem"], "CERTIFICATE REQUEST"),
        (["node.pem", "node.key", "trusted.pem"], "trust settings"),
    ] {
        run(&format!("recv 127.0.0.1:1 {}", options(&folder, files))).fails(1, advice);
    }
    let receive = |shown| {
        let sender =
            start(&format!("send --listen tcp://127.0.0.1:0 {}", options(&folder, shown))).fed("one\n");
        run(&format!(
            "recv {} {}",
            sender.address(),
            options(&folder, ["node.pem", "node.key", "joined.pem"])
        ))
    };
    assert_eq!(receive(USUAL).text(), "one\n");
    receive(["sha1.pem", "node.key", "ca.pem"]).fails(1, "SHA-256");
}
