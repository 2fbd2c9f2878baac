//! A ringer that does the sleeper's work under its lock, as callers do for an I/O thread.

use super::*;

struct Work {
    ready: Arc<ReadySet>,
    /// The entries that are seen to.
    done: Mutex<[bool; 2]>,
}

impl Work {
    /// False if more has come, so the sleeper must be awake.
    fn turn(self: &Arc<Self>, done: &mut [bool; 2]) -> bool {
        self.ready.collect(|entry| done[entry] = true);
        self.ready.doorbell().prepare(Some(&Waker::from(self.clone())));
        !self.ready.has_signals() && *done != [true; 2]
    }
}

impl Wake for Work {
    fn wake(self: Arc<Self>) {
        if !self.done.try_lock().is_ok_and(|mut done| self.turn(&mut done)) {
            self.ready.doorbell().wake_thread();
        }
    }
}

#[test]
fn no_signal_is_lost_between_the_sleeper_and_those_that_stand_in_for_it() {
    model(2, || {
        let work = Arc::new(Work { ready: ready_set(2), done: Mutex::default() });
        let ringers = [0, 1].map(|entry| signal(&work.ready, entry)).map(|it| spawn(move || it.raise()));
        loop {
            let mut done = work.done.lock().unwrap();
            work.ready.doorbell().cancel();
            let sleeps = work.turn(&mut done);
            if *done == [true; 2] {
                break;
            }
            drop(done);
            if sleeps {
                work.ready.doorbell().wait(None);
            }
        }
        ringers.into_iter().for_each(|ringer| ringer.join().unwrap());
        work.ready.doorbell().prepare(None);
    });
}
