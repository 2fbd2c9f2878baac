//! Makes system calls fail or wait, on this thread and those that it starts.

use std::os::fd::{FromRawFd, OwnedFd};

use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// With an `errno` of 0, the call succeeds and does nothing.
pub fn forbid(syscall: libc::c_long, errno: i32) {
    apply(syscall, vec![], errno);
}

/// Fails only the calls whose argument number `argument` has `value` in the bits of `mask`.
pub fn forbid_flags(syscall: libc::c_long, argument: u8, mask: i32, value: i32, errno: i32) {
    let test = SeccompCmpOp::MaskedEq(mask as u64);
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u64).unwrap();
    apply(syscall, vec![SeccompRule::new(vec![condition]).unwrap()], errno);
}

/// `fsync` and `fdatasync` wait until the result is dropped, and then fail.
#[allow(unsafe_code)]
pub fn stall_syncs() -> OwnedFd {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 2, libc::SYS_fsync as u32),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_fdatasync as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: `program` outlives the call, which returns a descriptor that nothing else owns.
    unsafe {
        let listener = nix::Error::result(libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program));
        OwnedFd::from_raw_fd(listener.unwrap() as i32)
    }
}

fn apply(syscall: libc::c_long, rules: Vec<SeccompRule>, errno: i32) {
    let (refuse, arch) = (SeccompAction::Errno(errno.cast_unsigned()), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new([(syscall, rules)].into(), SeccompAction::Allow, refuse, arch.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
