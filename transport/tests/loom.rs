//! The loom models of the hand-offs between a gate and an I/O thread, on the real code. They need no
//! special build, and so run with the other tests.

use std::sync::Arc;

use loom::sync::atomic;

#[path = "../src/channel/consumed.rs"]
mod consumed;
#[path = "../src/io/lease.rs"]
mod lease;

#[test]
fn a_counter_that_meets_its_mark_is_noticed_by_one_side() {
    loom::model(|| {
        let counter = Arc::new(consumed::ConsumedCounter::default());
        assert!(counter.want(10));
        let raised = counter.clone();
        let raising = loom::thread::spawn(move || raised.raise_to(5));
        let waits = counter.want(5);
        assert!(raising.join().unwrap() || !waits);
    });
}

/// A socket as epoll shows it, and the I/O thread's entry for it.
struct Kernel {
    is_readable: bool,
    thread_listens: bool,
}

/// Callers come and go while bytes arrive. Each reads what it finds, as long as it has the lease. The I/O thread
/// sleeps until its entry fires, so bytes that are left to nobody show as a deadlock.
#[test]
fn a_socket_is_never_left_to_nobody_or_leased_to_two_callers() {
    loom::model(|| {
        let kernel = loom::sync::Mutex::new(Kernel { is_readable: false, thread_listens: true });
        let shared = Arc::new((lease::SocketLease::default(), kernel, loom::sync::Condvar::new()));
        let holder = std::rc::Rc::new(loom::cell::UnsafeCell::new(()));
        let callers = [(); 2].map(|()| {
            let (shared, holder) = (shared.clone(), holder.clone());
            loom::thread::spawn(move || {
                let (lease, kernel, changed) = &*shared;
                let set_listening = |listens| {
                    assert_ne!(
                        std::mem::replace(&mut kernel.lock().unwrap().thread_listens, listens),
                        listens
                    );
                    changed.notify_all();
                    holder.with_mut(|_| ());
                };
                if lease.take(set_listening) {
                    kernel.lock().unwrap().is_readable = false;
                    lease.give_back(set_listening);
                }
            })
        });
        let (_, kernel, changed) = &*shared;
        let mut state = kernel.lock().unwrap();
        state.is_readable = true;
        while state.is_readable && !state.thread_listens {
            state = changed.wait(state).unwrap();
        }
        drop(state);
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        assert!(kernel.lock().unwrap().thread_listens);
    });
}
