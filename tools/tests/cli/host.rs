//! The command where its log cannot be written, its files cannot grow, or it is process 1.

use std::io::Write;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tidegate_testkit::{can_run, unique_shm};

use crate::support::{run, shell, start, start_after};

#[test]
fn a_log_that_cannot_be_written_does_not_stop_a_transfer() {
    let address = unique_shm();
    let mut sender = start_after("exec 2>/dev/full", &format!("send --listen {address} --log debug"));
    let (receiver, mut input) = (start(&format!("recv {address}")), sender.input());
    input.write_all(b"before\n").unwrap();
    assert_eq!(receiver.line(), "before\n");

    // The sender logs that it has refused this peer.
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "not the sender's secret").unwrap();
    run(&format!("stat {address} --secret-file {}", secret.path().display())).fails(1, "secret");

    input.write_all(b"after\n").unwrap();
    drop(input);
    assert_eq!(receiver.end().text(), "after\n");
    sender.end().ok();
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    const LIMIT: &str = "ulimit -f 1000";
    const BELOW_ANY_POOL: &str = "ulimit -f 10";
    start_after(BELOW_ANY_POOL, "doctor").end().fails(1, "does not work on this host");
    start_after(BELOW_ANY_POOL, &format!("send --listen {}", unique_shm())).end().fails(1, "ulimit -f");

    let (address, output) = (unique_shm(), tempfile::NamedTempFile::new().unwrap());
    let _sender = start(&format!("send --listen {address}")).fed("a line\n".repeat(300_000));
    let receiver = start_after(LIMIT, &format!("recv {address} >{}", output.path().display()));
    receiver.end().fails(1, "File too large");
}

#[test]
fn the_first_process_of_a_container_ends_on_a_signal() {
    const UNSHARE: &str = "unshare --user --map-root-user --pid --mount-proc --fork --kill-child";
    if !can_run(&Vec::from_iter(UNSHARE.split(' '))) {
        return;
    }
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut container = shell(&format!("exec {UNSHARE} \"$0\" send --listen :0"));
        let (_input, _address, pid) = (container.input(), container.address(), container.pid());
        let first = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        kill(Pid::from_raw(first.trim().parse().unwrap()), signal).unwrap();
        assert_eq!(container.end().code, Some(128 + signal as i32));
    }
}

#[test]
#[cfg_attr(not(target_env = "gnu"), ignore = "only builds for glibc try io_uring")]
fn doctor_outlives_a_filter_that_kills_at_io_uring_and_says_so() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, apply_filter};
    let (calls, arch) =
        ([(nix::libc::SYS_io_uring_setup, vec![])], std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, SeccompAction::KillProcess, arch);
    // The filter binds this thread, and the processes that it starts.
    let doctor = std::thread::spawn(|| {
        apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        run("doctor")
    });
    let report = String::from_utf8(doctor.join().unwrap().fails(1, "does not work on this host")).unwrap();
    for line in ["ok    tcp", "FAIL  io_uring: a seccomp filter kills", "SystemCallErrorNumber", "cpus"] {
        assert!(report.contains(line), "{report}");
    }
}
