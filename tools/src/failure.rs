//! Puts a failure into words for the command's user.

/// The library's settings, as its messages name them, and the command's flags for them.
const FLAGS: [(&str, &str); 2] = [("`secret`", "secret (--secret-file)"), ("`insecure`", "--insecure")];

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
    if error.kind() != tidegate::ErrorKind::Listen {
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
