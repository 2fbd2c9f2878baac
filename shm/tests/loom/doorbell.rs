//! The doorbell, with a thread or a task asleep on it.

use super::*;

fn two_ringers(sleep: fn(&Doorbell, &dyn Fn() -> bool)) {
    model(2, move || {
        let (doorbell, work) = (ready_set(1).doorbell().clone(), Arc::new([0, 0].map(AtomicU64::new)));
        let ringers = [0, 1].map(|index| {
            let (doorbell, work) = (doorbell.clone(), work.clone());
            spawn(move || {
                work[index].store(1, Relaxed);
                doorbell.ring();
            })
        });
        sleep(&doorbell, &|| work.iter().all(|done| done.load(Relaxed) == 1));
        ringers.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_thread_hears_both_ringers() {
    two_ringers(|doorbell, done| sleep_until(doorbell, done));
}

#[test]
fn a_task_hears_both_ringers() {
    two_ringers(|doorbell, done| {
        let alarm = Arc::new(Alarm::default());
        doorbell.prepare(Some(&alarm.clone().into()));
        while !done() {
            alarm.wait();
            doorbell.prepare(Some(&alarm.clone().into()));
        }
    });
}
