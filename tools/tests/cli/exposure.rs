//! Whom the ports that the command opens let in.

use std::os::unix::process::CommandExt;
use std::process::Command;

use tidegate_testkit::{Process, can_run, has_root};

use crate::support::{spawn, start};

const OTHER_USER: u32 = 12_345;

/// Starts the command in a network of its own, where no port is open to anybody.
fn start_cut_off(arguments: &str) -> Process {
    spawn(Command::new("unshare").args(["-Urn", env!("CARGO_BIN_EXE_tidegate")]).args(arguments.split(' ')))
}

#[test]
fn nothing_is_served_beyond_loopback_without_credentials_unless_insecure() {
    if !can_run(&["unshare", "-Urn"]) {
        return;
    }
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "a secret").unwrap();
    // The secret guards the nodes that `stat` asks, and not its own page.
    let with_secret = format!("stat --secret-file {} --serve", key.path().display());
    for command in ["stat --serve", &with_secret, "perf serve --listen", "send --listen"] {
        let refused = start_cut_off(&format!("{command} 0.0.0.0:0"));
        assert!(refused.message("").contains("--insecure"), "{command}");
        refused.end().fails(1, "");
        assert!(start_cut_off(&format!("{command} 0.0.0.0:0 --insecure")).address().starts_with("0.0.0.0:"));
    }
}

#[test]
fn the_metrics_page_on_loopback_is_private_to_its_user() {
    if !has_root() {
        return;
    }
    let (sender, allow) = (start("send --listen :0"), format!("--allow-user {OTHER_USER}"));
    let node = sender.address();
    for (flag, is_open) in [("", false), ("--allow-user 1", false), (&*allow, true), ("--insecure", true)] {
        let exporter = start(&format!("stat {node} --serve :0 {flag}"));
        let port = exporter.address().replace(':', "/");
        let script = format!(r"exec 3<>/dev/tcp/{port}; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3");
        let page =
            spawn(Command::new("bash").args(["-c", &script]).current_dir("/").uid(OTHER_USER)).end().text();
        assert_eq!(page.contains("tidegate_budget_bytes"), is_open, "{page}");
        assert_eq!(page.contains("403 Forbidden") && page.contains("--allow-user"), !is_open, "{page}");
    }
}
