//! Where a gate's signals come in, and how it sleeps on them. A union is one level more: a queue
//! that says which of its gates has signals, and an epoll set of all their doorbells.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use tidegate_shm::{ReadySet, Signal};
use tidegate_transport::{CallerDriver, NodeHandle};

use crate::wait::Alarm;

/// The in-process queue of a gate, or of a union and the gates below it.
struct Tree {
    ready: Arc<ReadySet>,
    /// Each with the number of its first channel. Empty for a gate.
    members: Vec<(usize, Tree)>,
}

impl Tree {
    #[inline]
    fn collect(&self, first: usize, found: &mut impl FnMut(usize)) {
        self.ready.collect(|entry| match self.members.get(entry) {
            Some((offset, member)) => member.collect(first + offset, found),
            None => found(first + entry),
        });
    }
}

/// One gate, as it was opened.
struct Leaf {
    first: usize,
    ready: Arc<ReadySet>,
    node: NodeHandle,
    relay: Option<Box<dyn Send + Sync>>,
}

pub(super) struct Signals {
    tree: Tree,
    leaves: Vec<Leaf>,
    /// For a union.
    doorbells: Option<Epoll>,
    alarm: Alarm,
}

impl Signals {
    pub(super) fn new(ready: Arc<ReadySet>, node: NodeHandle) -> Self {
        let leaves = vec![Leaf { first: 0, ready: ready.clone(), node, relay: None }];
        Self { tree: Tree { ready, members: Vec::new() }, leaves, doorbells: None, alarm: Alarm::default() }
    }

    /// Joins `members`, each with the number of its first channel.
    pub(super) fn union(members: Vec<(usize, Self)>) -> io::Result<Self> {
        let mut tree = Tree { ready: Arc::new(ReadySet::new(members.len())?), members: Vec::new() };
        let (doorbells, mut leaves) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Vec::new());
        for (first, member) in members {
            let signal =
                Signal::new(&tree.ready, tree.members.len()).expect("the set has an entry for each member");
            member.tree.ready.nest(signal.clone());
            // For whatever was signalled before the nesting.
            signal.raise();
            tree.members.push((first, member.tree));
            for leaf in member.leaves {
                doorbells.add(
                    leaf.ready.doorbell().fd(),
                    EpollEvent::new(EpollFlags::EPOLLIN, leaves.len() as u64),
                )?;
                leaves.push(Leaf { first: first + leaf.first, ..leaf });
            }
        }
        Ok(Self { tree, leaves, doorbells: Some(doorbells), alarm: Alarm::default() })
    }

    #[inline]
    pub(super) fn collect(&self, found: &mut impl FnMut(usize)) {
        self.tree.collect(0, found);
        // Another process can reach no queue, only the bitmap of the gate that it writes to.
        self.leaves.iter().for_each(|leaf| leaf.ready.collect_shared(|entry| found(leaf.first + entry)));
    }

    pub(super) fn caller_drivers(&self) -> impl Iterator<Item = &CallerDriver> {
        self.leaves.iter().filter_map(|leaf| leaf.node.caller_driver())
    }

    /// Announces a sleep. Collect once more afterwards.
    pub(super) fn prepare(&mut self, task: Option<&Waker>) {
        for leaf in &mut self.leaves {
            if task.is_some() {
                leaf.relay.get_or_insert_with(|| leaf.node.relay(leaf.ready.doorbell()));
            }
            leaf.ready.doorbell().prepare(task);
        }
    }

    pub(super) fn cancel(&self) {
        self.leaves.iter().for_each(|leaf| leaf.ready.doorbell().cancel());
    }

    /// Sleeps after [`Signals::prepare`]. It may return early.
    pub(super) fn sleep(&self, timeout: Option<Duration>) {
        let Some(doorbells) = &self.doorbells else { return self.leaves[0].ready.doorbell().wait(timeout) };
        let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(86_400)).into());
        // An interruption is just an early return.
        let _ = ppoll(&mut [PollFd::new(doorbells.0.as_fd(), PollFlags::POLLIN)], timeout, None);
        self.clear();
        self.cancel();
    }

    /// Makes [`Signals::fd`] unreadable.
    pub(super) fn clear(&self) {
        let Some(doorbells) = &self.doorbells else { return self.leaves[0].ready.doorbell().clear() };
        let mut rung = [EpollEvent::empty(); 64];
        for _ in 0..self.leaves.len().div_ceil(rung.len()) {
            let count = doorbells.wait(&mut rung, EpollTimeout::ZERO).unwrap_or(0);
            rung[..count]
                .iter()
                .for_each(|event| self.leaves[event.data() as usize].ready.doorbell().clear());
        }
    }

    /// Readable when a doorbell has rung.
    pub(super) fn fd(&self) -> io::Result<OwnedFd> {
        self.doorbells
            .as_ref()
            .map_or(self.leaves[0].ready.doorbell().fd(), |doorbells| doorbells.0.as_fd())
            .try_clone_to_owned()
    }

    /// Wakes the task or the event loop that waits, if there is one.
    pub(super) fn wake(&self) {
        self.leaves[0].ready.doorbell().ring();
    }

    pub(super) fn ring(&self) {
        self.leaves[0].ready.doorbell().ring_always();
    }

    /// Rings at `deadline`, in place of any earlier request.
    pub(super) fn ring_at(&mut self, deadline: Instant) {
        let leaf = &self.leaves[0];
        self.alarm.set(&leaf.node, leaf.ready.doorbell(), deadline);
    }
}
