//! Wakes an application's async task when another process rings its doorbell, or a deadline passes.
//! Another process can only write an eventfd, and the application's executor may have no timer.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use tidegate_shm::Doorbell;
use tokio::sync::oneshot;

use super::mailbox::Mailbox;
use crate::proto::control::Input;
use crate::{Error, ErrorExt};

pub(super) async fn relay(doorbell: Arc<Doorbell>, mut dropped: oneshot::Receiver<()>, mailbox: Mailbox) {
    // It is never read here: the owner may be waiting on the same eventfd.
    let rung = match crate::io::watch::eventfd(doorbell.fd()) {
        Ok(rung) => rung,
        Err(error) => return mailbox.input(Input::Stop(Error::os("watch a doorbell", &error))),
    };
    poll_fn(|cx| {
        while let Poll::Ready(Ok(mut ready)) = rung.poll_read_ready(cx) {
            ready.clear_ready();
            doorbell.wake_task();
        }
        Pin::new(&mut dropped).poll(cx).map(drop)
    })
    .await;
}

pub(super) async fn alarm(doorbell: Arc<Doorbell>, deadline: Instant, dropped: oneshot::Receiver<()>) {
    if tokio::time::timeout_at(deadline.into(), dropped).await.is_err() {
        doorbell.ring_always();
    }
}
