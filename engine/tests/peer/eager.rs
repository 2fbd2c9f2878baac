//! A consumer that keeps to the protocol, but is quicker or more insistent than a node would be.

use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, mpsc};

use tidegate::Node;
use tidegate_testkit::{deadline, until};
use tidegate_transport::limits::{EVENT_BYTES, MESSAGE_BACKLOG_BYTES};
use tidegate_transport::proto::frame::Kind;
use tidegate_transport::proto::handshake::Role;
use tidegate_transport::proto::message::{Message, OpenRequest};

use crate::assert_protocol_error;
use crate::common::Via;
use crate::common::handshake::socket_of;
use crate::link::{Remote, patient};

const ENDLESS_CREDIT: Kind = Kind::Credit { limit: 1 << 60, scarce: false, window: None };

fn dial(node: &Node) -> Remote {
    Remote::new(TcpStream::connect(socket_of(&node.addresses()[0])).unwrap(), Role::Dialer)
}

fn ask(peer: &mut Remote, channel: u64, partition: &str, subpartition: u32) -> Message {
    peer.tell(&Message::Open {
        channel,
        partition: partition.into(),
        request: OpenRequest { subpartition, ..Default::default() },
    });
    peer.hear()
}

#[test]
fn credit_that_answers_an_opening_at_once_is_not_lost() {
    for via in Via::TCP {
        let (_deadline, node) = (deadline(), patient(via.listening()).start().unwrap());
        let mut partition = node.partition("p").subpartitions(200).open().unwrap();
        let mut peer = dial(&node);
        for index in 0..200 {
            assert!(matches!(ask(&mut peer, index.into(), "p", index), Message::Opened { .. }));
            peer.send(ENDLESS_CREDIT, index.into(), &[]);
            // It is more than a channel's first credit, and this peer sends no other.
            partition.write(index as usize, &[0; 10_000]).unwrap();
            partition.flush();
            peer.skip_to(|kind| matches!(kind, Kind::Data { records: 1, .. }));
        }
    }
}

#[test]
fn a_node_that_always_has_more_to_send_still_reads() {
    const CHANNELS: u32 = 500;
    for via in Via::TCP {
        let (_deadline, node) = (deadline(), patient(via.listening()).start().unwrap());
        let mut partition = node.partition("p").subpartitions(CHANNELS as usize).open().unwrap();
        let (mut peer, done) = (dial(&node), AtomicBool::new(false));
        for index in 0..CHANNELS {
            ask(&mut peer, index.into(), "p", index);
            peer.send(ENDLESS_CREDIT, index.into(), &[]);
        }
        std::thread::scope(|scope| {
            // Each record costs the writer one step, and the I/O thread a frame for every channel.
            scope.spawn(|| {
                while !done.load(Relaxed) && partition.broadcast(&[0; 8]).is_ok() {
                    partition.flush();
                }
            });
            for channel in 1000..1020 {
                assert_eq!(ask(&mut peer, channel, "absent", 0), Message::Parked { channel });
            }
            done.store(true, Relaxed);
            drop(peer);
        });
    }
}

#[test]
fn messages_that_pile_up_in_front_of_a_busy_handler_end_their_connection_at_once() {
    let (_deadline, node) = (deadline(), patient(Via::Poll.listening()).start().unwrap());
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let partition = node.partition("p").on_task_event(move |_, _| _ = released.lock().unwrap().recv());
    let (partition, mut peer) = (partition.open().unwrap(), dial(&node));
    ask(&mut peer, 0, "p", 0);
    // The surplus is more than the sockets hold, so the node has read past its limit by the end.
    for _ in 0..(MESSAGE_BACKLOG_BYTES + (64 << 20)) / EVENT_BYTES {
        peer.tell(&Message::TaskEvent { channel: 0, payload: vec![0; EVENT_BYTES] });
    }
    until(|| node.metrics().connections == 0);
    drop(release);
    assert_protocol_error(&partition.finish().wait().unwrap_err(), "faster than they can be handled");
}
