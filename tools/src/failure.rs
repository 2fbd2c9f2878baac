//! Puts a failure into words for the command's user.

use std::fmt::Display;

use tidegate::ErrorKind;

/// Endings that need more than a message and status 1.
#[derive(Debug, thiserror::Error)]
pub enum Exit {
    /// Options that are each valid but do not go together.
    #[error("{0}")]
    Usage(String),
    /// The cause was printed when it happened, and the rest of the work went on.
    #[error("already reported")]
    Reported,
    /// The reader of standard output has seen enough, as `head` does. That is no failure.
    #[error("standard output was closed")]
    OutputClosed,
}

pub fn usage(message: impl Into<String>) -> Exit {
    Exit::Usage(message.into())
}

/// As many of `names` as an error should list, and as much of each.
pub fn listed(names: impl Iterator<Item = impl Display>) -> Vec<String> {
    names.take(30).map(|name| format!("{name:.40}")).collect()
}

/// The library's settings, as its messages name them, and what the command has for them.
const FLAGS: [(&str, &str); 14] = [
    ("raise max_bytes, or free what is no longer needed", "raise --quota, or give --keep"),
    ("raise max_bytes, or lower keep_bytes", "raise --quota, or lower --keep"),
    ("ask to append to it or to replace it", "give --append or --replace"),
    ("`secret`", "secret (--secret-file)"),
    ("`insecure`", "--insecure"),
    ("see spill_dir", "set TMPDIR"),
    ("allow_user", "--allow-user"),
    ("memory_budget_bytes", "--memory-budget"),
    ("max_record_bytes", "--max-record"),
    ("max_window_bytes", "--pool"),
    ("pool_bytes", "--pool"),
    ("io_threads", "--io-threads"),
    ("caller_driven", "--caller-driven"),
    ("zero_copy_send", "--zero-copy-send"),
];

/// `error` and its causes on one line. A library error ends the chain, as it quotes its own cause.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        match cause.downcast_ref::<tidegate::Error>() {
            Some(error) => {
                parts.push(with_flags(error));
                break;
            }
            None => parts.push(cause.to_string()),
        }
    }
    parts.join(": ")
}

fn with_flags(error: &tidegate::Error) -> String {
    let message = error.to_string();
    // This quotes another program, whose settings are not the command's.
    if error.kind() == ErrorKind::ProducerFailed {
        return message;
    }
    FLAGS.iter().fold(message, |message, (setting, flag)| message.replace(setting, flag))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal_of(address: &str) -> String {
        let error = tidegate::Node::builder().listen(address).start().unwrap_err();
        assert!(!error.to_string().contains("--"), "the library names a flag: {error}");
        describe(&anyhow::Error::new(error).context("cannot send"))
    }

    #[test]
    fn a_setting_is_named_by_its_flag() {
        let message = refusal_of("0.0.0.0:0");
        assert!(
            message.ends_with("a shared secret (--secret-file) or certificates, or --insecure to do without"),
            "{message}"
        );
    }

    #[test]
    fn the_operating_systems_cause_is_given_once() {
        let message = refusal_of("shm:///no/such/folder/socket");
        assert_eq!(message.matches("No such file or directory").count(), 1, "{message}");
    }
}
