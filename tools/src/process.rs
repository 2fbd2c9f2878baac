//! What `/proc` says of a node's process: its command line, and who reads its standard output.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use tidegate::NodeMetrics;

/// The library's limit for a name.
const MAX_NAME_BYTES: usize = 1024;

fn file_name(program: &OsString) -> String {
    Path::new(program).file_name().unwrap_or(program).display().to_string()
}

/// The arguments with spaces between, and without the program's folder.
fn join(arguments: &[OsString]) -> Option<String> {
    let mut line = file_name(arguments.first()?);
    line.extend(arguments[1..].iter().map(|argument| format!(" {}", argument.display())));
    line.truncate(line.floor_char_boundary(MAX_NAME_BYTES));
    Some(line).filter(|line| !line.is_empty())
}

pub fn own_command_line() -> String {
    join(&Vec::from_iter(std::env::args_os())).unwrap_or_else(|| "tidegate".into())
}

fn arguments(pid: u32) -> Vec<OsString> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let arguments = bytes.strip_suffix(b"\0").unwrap_or(&bytes).split(|&byte| byte == 0);
    arguments.map(|argument| OsString::from_vec(argument.into())).collect()
}

pub fn command_line(pid: u32) -> Option<String> {
    join(&arguments(pid))
}

/// The process id of the node that answered at `address`, if it means the same in this `/proc`. That of
/// another host or PID namespace is likely to stand for another program here.
pub fn local_pid(address: &str, node: &NodeMetrics) -> Option<u32> {
    let place = address.trim_start_matches("tcp://");
    let is_near = ["shm://", "127.", "localhost:", "[::1]"].iter().any(|start| place.starts_with(start));
    let is_same_program = || match node.program.is_empty() {
        true => node.pid != 1,
        false => arguments(node.pid).first().is_some_and(|program| file_name(program) == node.program),
    };
    (is_near && is_same_program()).then_some(node.pid)
}

/// The node's own name, or else as much of its command line as is known.
pub fn node_name(address: &str, node: &NodeMetrics) -> String {
    let name = node.name.clone().or_else(|| command_line(local_pid(address, node)?));
    name.unwrap_or_else(|| if node.program.is_empty() { "process".into() } else { node.program.clone() })
}

/// The pipe, named or not, behind a descriptor of a process.
fn pipe(pid: u32, fd: u8) -> Option<PathBuf> {
    let link = format!("/proc/{pid}/fd/{fd}");
    fs::metadata(&link).ok().filter(|file| file.file_type().is_fifo()).and_then(|_| fs::read_link(link).ok())
}

/// The processes that follow `pid` in its shell pipeline, the nearest first.
pub fn downstream(pid: u32) -> Vec<u32> {
    let Some(first) = pipe(pid, 1) else { return Vec::new() };
    let mut readers: HashMap<PathBuf, Vec<u32>> = HashMap::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for reader in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if let Ok(input) = fs::read_link(format!("/proc/{reader}/fd/0")) {
            readers.entry(input).or_default().push(reader);
        }
    }
    let (mut found, mut followed) = (readers.remove(&first).unwrap_or_default(), 0);
    while let Some(&stage) = found.get(followed) {
        found.extend(pipe(stage, 1).and_then(|output| readers.remove(&output)).unwrap_or_default());
        followed += 1;
    }
    found
}
