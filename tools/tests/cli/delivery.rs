//! A sender succeeds only if its receiver has put the records where they belong.

use tempfile::tempdir;
use tidegate_testkit::unique_shm;

use crate::support::{start, start_after};

fn numbers() -> String {
    (0..20_000).map(|number| format!("{number}\n")).collect()
}

#[test]
fn a_sender_fails_if_its_receiver_cannot_store_or_print_the_records() {
    let folder = tempdir().unwrap();
    let store = format!("--store {} --replace --quota 4KiB", folder.path().display());
    for scheme in ["", "tcp://"] {
        for (input, setup, options) in [(numbers(), "true", &*store), ("1\n".into(), "exec >/dev/full", "")] {
            let sender = start("send --listen :0").fed(input);
            let receiver = start_after(setup, &format!("recv {scheme}{} {options}", sender.address()));
            assert_eq!(receiver.end().code, Some(1));
            assert_eq!(sender.end().code, Some(1), "{scheme} {options}");
        }
    }
}

#[test]
fn a_sender_does_not_wait_for_the_other_senders_of_its_receiver() {
    let folder = tempdir().unwrap();
    for options in [String::new(), format!("--store {}", folder.path().display())] {
        let addresses = [unique_shm(), unique_shm()];
        let receiver = start(&format!("recv {} {options}", addresses.join(" ")));
        for address in addresses {
            start(&format!("send --listen {address}")).fed("1\n").end().ok();
        }
        receiver.end().ok();
    }
}
