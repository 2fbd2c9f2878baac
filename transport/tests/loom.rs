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

/// A socket as epoll shows it, the I/O thread's entry for it, and its timer.
#[derive(Default)]
struct Kernel {
    is_readable: bool,
    thread_is_deaf: bool,
    timer_runs: bool,
}

/// Callers come and go while bytes arrive. Each reads what it finds, as long as it has the lease, and one tries to
/// park that. The I/O thread sleeps until its entry or its timer fires, so bytes that are left to nobody show as a
/// deadlock.
#[test]
fn a_socket_is_never_left_to_nobody_or_leased_to_two_callers() {
    struct Shared {
        lease: lease::SocketLease,
        kernel: loom::sync::Mutex<Kernel>,
        changed: loom::sync::Condvar,
        holder: loom::cell::UnsafeCell<()>,
    }

    impl Shared {
        fn change(&self, change: impl FnOnce(&mut Kernel)) {
            // Before the kernel's lock, which would order two holders by itself.
            self.holder.with_mut(|_| ());
            change(&mut self.kernel.lock().unwrap());
            self.changed.notify_all();
            self.holder.with_mut(|_| ());
        }

        fn set_listening(&self, listens: bool) {
            self.change(|kernel| {
                assert_eq!(std::mem::replace(&mut kernel.thread_is_deaf, !listens), listens)
            });
        }
    }

    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (lease, kernel, changed, holder) = Default::default();
        let shared = std::rc::Rc::new(Shared { lease, kernel, changed, holder });
        let callers = [true, false].map(|sets_timer| {
            let shared = shared.clone();
            loom::thread::spawn(move || {
                let lease = &shared.lease;
                if lease.take(|listens| shared.set_listening(listens)) {
                    shared.change(|kernel| kernel.is_readable = false);
                    if sets_timer && !lease.is_timed() {
                        lease.set_timed(true, || shared.change(|kernel| kernel.timer_runs = true));
                    }
                    if !lease.park() {
                        lease.give_back(|listens| shared.set_listening(listens));
                    }
                }
            })
        });
        let serve_a_byte = || {
            shared.kernel.lock().unwrap().is_readable = true;
            loop {
                let mut kernel = shared.kernel.lock().unwrap();
                while kernel.is_readable && kernel.thread_is_deaf && !kernel.timer_runs {
                    kernel = shared.changed.wait(kernel).unwrap();
                }
                if !std::mem::take(&mut kernel.timer_runs) {
                    return;
                }
                drop(kernel);
                shared.lease.reclaim(|listens| shared.set_listening(listens));
            }
        };
        serve_a_byte();
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        serve_a_byte();
        assert!(!shared.kernel.lock().unwrap().thread_is_deaf);
    });
}
