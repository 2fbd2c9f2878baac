//! Gives a forked child its own copy of the records that Python and C programs keep.
//!
//! A kept record may lie in memory that a `fork` leaves shared: a partition's pool, or the spill file. Once the
//! parent drops the record, that memory is reused under the child. So just before a fork the parent copies the
//! pages of such records, and the child moves the copies to the addresses of the originals.

use std::cell::Cell;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use bytes::Bytes;
use slab::Slab;

use crate::pages::{self, PageCopy};

type Addresses = Slab<Range<usize>>;

/// Where the records lie that are kept now.
static KEPT: Mutex<Addresses> = Mutex::new(Slab::new());

thread_local! {
    /// The fork that this thread is making. `ManuallyDrop` spares the thread a destructor, so that it can still
    /// fork while it exits.
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

struct Fork {
    copies: Vec<PageCopy>,
    /// No record comes or goes between the copy and the fork.
    _kept: MutexGuard<'static, Addresses>,
}

/// A record that is listed in [`KEPT`].
struct Listed {
    key: usize,
    record: Bytes,
}

impl AsRef<[u8]> for Listed {
    fn as_ref(&self) -> &[u8] {
        &self.record
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        kept().remove(self.key);
    }
}

fn kept() -> MutexGuard<'static, Addresses> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The same bytes at the same address. A child that is forked while they live gets them as they are then.
pub fn copied_on_fork(record: Bytes) -> Bytes {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers never unwind, and the child's neither allocates nor waits for a lock.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    let addresses = record.as_ptr_range();
    let key = kept().insert(addresses.start.expose_provenance()..addresses.end.addr());
    Bytes::from_owner(Listed { key, record })
}

extern "C" fn before_fork() {
    let kept = kept();
    let records = kept.iter().map(|(_, record)| record.clone());
    // SAFETY: a listed record is mapped, and the lock keeps it listed.
    let copies = unsafe { pages::copy_shared(records) }.unwrap_or_else(|error| {
        // A handler cannot make the fork fail.
        let _ = writeln!(std::io::stderr(), "tidegate: kept records may change in the forked child: {error}");
        Vec::new()
    });
    FORK.set(Some(ManuallyDrop::new(Fork { copies, _kept: kept })));
}

extern "C" fn in_parent() {
    drop(FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut fork) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    for copy in fork.copies.drain(..) {
        // SAFETY: the records are still mapped, and no other thread exists. The rest of their pages belongs to a
        // node, which stays with the parent.
        unsafe { copy.replace_original() };
    }
    // Freeing the list is not safe this early in a child.
    std::mem::forget(std::mem::take(&mut fork.copies));
}
