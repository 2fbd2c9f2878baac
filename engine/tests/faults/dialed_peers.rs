//! A node that listens nowhere serves a peer that it dialed, but only if it is told to.

use std::time::Duration;

use tidegate::{ErrorKind, Transport};

use crate::common::{first_error, gate};
use crate::support::stream::Stream;
use crate::support::{APART, assert_error, each, exchange};

#[test]
fn a_node_serves_the_peer_that_it_dialed_on_that_connection() {
    each(APART, |via| {
        let collector = via.listening().start().unwrap();
        let producer = via.builder().serve_dialed_peers(true).start().unwrap();
        let address = producer.connect(&collector.addresses()[0]).unwrap();
        assert_eq!(address, address.to_string().parse().unwrap());
        exchange(&producer, &collector, &address);
        exchange(&collector, &producer, &collector.addresses()[0]);
        assert_eq!(producer.connect(&collector.addresses()[0]).unwrap(), address);
        assert_eq!(collector.metrics().connections, usize::from(via.transport() == Transport::Tcp));

        let mut partition = producer.partition("cut").open().unwrap();
        let mut cut = gate(&collector, &address, "cut", 1);
        Stream::new(1, 100).write(&mut partition, 0, 1).unwrap();
        Stream::new(1, 100).read_to(&mut cut, 1).unwrap();
        producer.shutdown();
        assert!(matches!(first_error(&mut cut).kind(), ErrorKind::PeerLost | ErrorKind::ProducerFailed));
        let late = collector.gate().request_timeout(Duration::from_millis(300)).channel(&address, "cut", 0);
        assert_eq!(first_error(&mut late.open().unwrap()).kind(), ErrorKind::Unreachable);
    });
}

#[test]
fn by_default_the_dialed_peer_is_refused_and_a_third_node_never_gets_through() {
    each(APART, |via| {
        let (collector, producer) = (via.listening().start().unwrap(), via.builder().start().unwrap());
        let _partition = producer.partition("p").open().unwrap();
        let address = producer.connect(&collector.addresses()[0]).unwrap();
        assert_error(
            &first_error(&mut gate(&collector, &address, "p", 1)),
            ErrorKind::Denied,
            &["does not listen"],
        );

        let third = via.builder().start().unwrap();
        assert_error(&third.connect(&address).unwrap_err(), ErrorKind::Unreachable, &["not connected"]);
        assert_eq!(via.builder().listen(&address).start().unwrap_err().kind(), ErrorKind::Listen);
    });
}

#[test]
fn a_gate_may_open_before_the_peer_connects() {
    each(APART, |via| {
        let [first, second] = [(); 2].map(|()| via.listening().start().unwrap());
        let producer = via.builder().serve_dialed_peers(true).connections(3).start().unwrap();
        let address = producer.connect(&first.addresses()[0]).unwrap();
        let mut gate = gate(&second, &address, "p", 1);
        let mut partition = producer.partition("p").open().unwrap();
        Stream::new(2, 100).write(&mut partition, 0, 10).unwrap();
        let finish = partition.finish();
        producer.connect(&second.addresses()[0]).unwrap();
        assert_eq!(Stream::new(2, 100).read(&mut gate).unwrap(), 10);
        finish.wait().unwrap();
    });
}
