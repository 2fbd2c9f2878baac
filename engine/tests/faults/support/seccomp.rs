//! Makes system calls fail, on this thread and those that it starts.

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

fn apply(syscall: libc::c_long, rules: Vec<SeccompRule>, errno: i32) {
    let (refuse, arch) = (SeccompAction::Errno(errno.cast_unsigned()), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new([(syscall, rules)].into(), SeccompAction::Allow, refuse, arch.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
