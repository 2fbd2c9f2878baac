//! TLS, with certificates and with only the secret.

mod authority;
mod intruders;
mod providers;
mod vouching;

use std::thread::scope;

use tidegate::{Address, Certificates, Compression, Error, ErrorKind, Node, NodeBuilder, Transport};

use crate::common::{Got, Pair, Via, drain, first_error, gate};
use crate::support::proxy::Proxy;
use crate::support::stream::Stream;
use crate::support::{assert_error, deadline, each, exchange};
use authority::{Authority, Pem};

const HOST: &str = "127.0.0.1";

/// Runs `test` for each driver, with certificates and with the secret.
fn on_every_driver(test: impl Fn(&Pair) + Sync) {
    let certificates = Authority::new("ours").issue(HOST).load();
    each(Via::TCP.into_iter().flat_map(|via| [(via, true), (via, false)]), |(via, with_certificates)| {
        test(&Pair::with(via, |node| match with_certificates {
            true => node.certificates(certificates.clone()),
            false => node.secret("the secret"),
        }));
    });
}

/// Why `node` gets no channel from `address`.
fn refusal(node: &Node, address: &Address) -> Error {
    first_error(&mut gate(node, address, "p", 1))
}

#[test]
fn records_and_snapshots_pass_a_proxy_that_can_read_neither() {
    on_every_driver(|pair| {
        let proxy = Proxy::new(&pair.address);
        let mut partition = pair.producer.partition("in plain sight").open().unwrap();
        partition.write(0, b"in plain sight").unwrap();
        let snapshot = pair.consumer.inspect(&proxy.address).unwrap();
        assert!(snapshot.encrypted && snapshot.partitions[0].name == "in plain sight");
        let _finish = partition.finish();
        let got = drain(&mut gate(&pair.consumer, &proxy.address, "in plain sight", 1));
        assert_eq!(got, [[Got::record("in plain sight"), Got::END]]);
        for bytes in proxy.seen() {
            assert_eq!(bytes[..2], [22, 3], "the first bytes are not those of TLS");
            assert!(!bytes.windows(8).any(|part| part == b"in plain" || part == b"TIDEGATE"));
        }
    });
}

#[test]
fn a_secret_leaves_records_in_the_clear_only_if_asked_to() {
    each([false, true], |encrypt| {
        let pair = Pair::with(Via::Poll, |node| node.secret("the secret").encrypt(encrypt));
        let proxy = Proxy::new(&pair.address);
        let mut partition = pair.producer.partition("p").open().unwrap();
        partition.write(0, b"in plain").unwrap();
        let _finish = partition.finish();
        assert_eq!(
            drain(&mut gate(&pair.consumer, &proxy.address, "p", 1)),
            [[Got::record("in plain"), Got::END]]
        );
        assert_eq!(proxy.seen().concat().windows(8).any(|part| part == b"in plain"), !encrypt);
        assert_eq!(pair.producer.metrics().encrypted, encrypt);
    });
}

#[test]
fn a_stream_arrives_whole_however_it_is_cut_and_beside_a_stalled_sibling() {
    on_every_driver(|pair| {
        let proxy = Proxy::in_pieces(&pair.address, 20_000);
        let partition = pair.producer.partition("p").subpartitions(2).compression(Compression::Lz4);
        let mut partition = partition.open().unwrap();
        let _stalled = pair.consumer.gate().channel(&proxy.address, "p", 1).open().unwrap();
        while partition.try_write(1, &[0; 2000]).is_ok() {}
        let mut gate = gate(&pair.consumer, &proxy.address, "p", 1);
        scope(|scope| {
            scope.spawn(move || {
                Stream::new(1, 200_000).write(&mut partition, 0, 40).unwrap();
                drop(partition.finish());
            });
            assert_eq!(Stream::new(1, 200_000).read(&mut gate).unwrap(), 40);
        });
    });
}

#[test]
fn a_changed_byte_ends_the_connection_before_it_reaches_the_reader() {
    on_every_driver(|pair| {
        let proxy = Proxy::new(&pair.address);
        let mut partition = pair.producer.partition("p").open().unwrap();
        let (mut gate, mut stream) = (gate(&pair.consumer, &proxy.address, "p", 1), Stream::new(2, 4000));
        Stream::new(2, 4000).write(&mut partition, 0, 10).unwrap();
        stream.read_to(&mut gate, 10).unwrap();
        proxy.change_byte(proxy.seen()[0].len() + 30_000);
        let mut writer = stream;
        scope(|scope| {
            // The producer learns the cause if the consumer's alert comes before the reset.
            let causes = [ErrorKind::Protocol, ErrorKind::PeerLost];
            scope.spawn(move || assert!(causes.contains(&writer.flood(&mut partition, 0).kind())));
            assert_error(&stream.read(&mut gate).unwrap_err(), ErrorKind::Protocol, &["changed on its way"]);
        });
    });
}

#[test]
fn each_refusal_names_its_cause_for_channels_and_for_inspection() {
    let _deadline = deadline();
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let with = |pem: Pem| Node::builder().certificates(pem.load());
    let good = || with(ours.issue(HOST));
    let secret = |secret| Node::builder().secret(secret);
    let cases: [(NodeBuilder, NodeBuilder, &str); 15] = [
        (good(), Node::builder(), "uses TLS, and this node does not"),
        (good().encrypt(false), Node::builder(), "uses TLS, and this node does not"),
        (secret("a"), secret("a").encrypt(false), "uses TLS, and this node does not"),
        (secret("a").insecure(true), Node::builder(), "the same secret"),
        (Node::builder(), good(), "it does not use TLS"),
        (secret("a").encrypt(false), secret("a"), "it does not use TLS"),
        (with(ours.issue_until(HOST, 2001)), good(), "its certificate has expired"),
        (good(), with(ours.issue_until(HOST, 2001)), "this node's certificate has expired"),
        (with(ours.issue("elsewhere")), good(), "its certificate has the wrong name"),
        (
            with(theirs.issue(HOST).trusting(&[&ours])),
            good(),
            "its certificate is not signed by an authority",
        ),
        (
            good(),
            with(theirs.issue(HOST).trusting(&[&ours])),
            "this node's certificate is not signed by an authority",
        ),
        (good(), secret("a"), "one side uses certificates"),
        (secret("a"), good(), "one side uses certificates"),
        (secret("a"), secret("b"), "secret is wrong"),
        (good().secret("a"), good().secret("b"), "secret is wrong"),
    ];
    for (listener, dialer, cause) in cases {
        // This form of address would move to shared memory, if the handshake let it.
        let (listener, dialer) = (listener.listen("127.0.0.1:0").start().unwrap(), dialer.start().unwrap());
        let address = &listener.addresses()[0];
        assert_error(&refusal(&dialer, address), ErrorKind::Denied, &[cause]);
        assert_error(&dialer.inspect(address).unwrap_err(), ErrorKind::Denied, &[cause]);
    }
    let without_credential = Node::builder().encrypt(true).start().unwrap_err();
    assert_error(&without_credential, ErrorKind::InvalidArgument, &["secret or certificates"]);
}

#[test]
fn certificates_rotate_while_a_channel_stays_open() {
    let _deadline = deadline();
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let certificates = old.issue(HOST).load();
    let producer = Via::Uring.listening().certificates(certificates.clone()).start().unwrap();
    let address = &producer.addresses()[0];
    let consumer =
        |authority: &Authority| Node::builder().certificates(authority.issue("c").load()).start().unwrap();
    let early = consumer(&old);
    exchange(&producer, &early, address);
    assert_eq!(refusal(&consumer(&new), address).kind(), ErrorKind::Denied);

    let Pem { chain, key, authorities } = new.issue(HOST);
    certificates.rotate(chain.as_bytes(), b"", authorities.as_bytes()).unwrap_err();
    exchange(&producer, &consumer(&old), address);
    certificates.rotate(chain.as_bytes(), key.as_bytes(), authorities.as_bytes()).unwrap();
    exchange(&producer, &consumer(&new), address);
    exchange(&producer, &early, address);
    assert_eq!(refusal(&consumer(&old), address).kind(), ErrorKind::Denied);
}

#[test]
fn one_host_still_shares_memory_and_a_name_is_checked_as_a_name() {
    let _deadline = deadline();
    let certificates = Authority::new("ours").issue("localhost").load();
    let start = || {
        Node::builder()
            .listen("127.0.0.1:0")
            .certificates(certificates.clone())
            .connections(2)
            .start()
            .unwrap()
    };
    let (producer, consumer) = (start(), start());
    let by_name: Address = producer.addresses()[0].to_string().replace(HOST, "localhost").parse().unwrap();
    assert_eq!(exchange(&producer, &consumer, &by_name), Transport::Shm);
    assert_eq!(exchange(&producer, &consumer, &by_name.tcp_only()), Transport::Tcp);
    assert_eq!(consumer.metrics().connections, 2);
}

#[test]
fn pem_is_read_as_people_save_it_or_refused_with_the_cause() {
    let authority = Authority::new("ours");
    let (pem, other) = (authority.issue(HOST), authority.issue(HOST));
    let load = |change: &dyn Fn(&str) -> Vec<u8>| {
        Certificates::from_pem(&change(&pem.chain), &change(&pem.key), &change(&pem.authorities))
    };
    load(&|text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into()).unwrap();
    load(&|text| format!("Grüße\n\n  {}", text.replace('\n', " \n  ").trim()).into()).unwrap();
    let refused = |outcome: Result<_, _>, cause| {
        assert_error(&outcome.unwrap_err(), ErrorKind::InvalidArgument, &[cause])
    };
    refused(
        load(&|text| [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()),
        "UTF-8",
    );
    refused(load(&|text| text.replace('\n', "\n\n").into()), "empty line");
    refused(load(&|_| Vec::new()), "no certificate");
    refused(load(&|text| text[..100].into()), "cut short");
    let with_key =
        |key: &str| Certificates::from_pem(pem.chain.as_bytes(), key.as_bytes(), pem.authorities.as_bytes());
    refused(with_key(&other.key), "does not belong");
    refused(with_key(&pem.key.replace("PRIVATE", "ENCRYPTED PRIVATE")), "passphrase");

    // The last of these five bytes is the certificate's version, counted from 0.
    let mut der = pem::parse(&pem.chain).unwrap().into_contents();
    assert_eq!(der[8..13], [0xa0, 3, 2, 1, 2]);
    der[12] = 0;
    let first_version = pem::encode(&pem::Pem::new("CERTIFICATE", der));
    refused(
        Certificates::from_pem(first_version.as_bytes(), pem.key.as_bytes(), pem.authorities.as_bytes()),
        "version 3",
    );
}
