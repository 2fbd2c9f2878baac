//! One side's progress through the handshake.

use super::*;
use crate::NodeState;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expected {
    Hello,
    Proof,
    Welcome,
    Choice,
}

/// One side of a handshake. Its owner sends [`Handshake::output`], and feeds it what the peer sends.
/// Between messages, the owner decides with [`Handshake::welcome`] and [`Handshake::choose`].
pub struct Handshake {
    role: Role,
    /// The peer's name in errors.
    pub peer: String,
    /// What is to be sent, also after an error, as it tells the peer what is wrong.
    pub output: Vec<u8>,
    input: Vec<u8>,
    expected: Expected,
    transcript: Transcript,
    /// What the proofs are made from.
    key: Vec<u8>,
    has_secret: bool,
    is_in_tls: bool,
    hello: Option<Hello>,
    has_proved: bool,
    /// From the listener's welcome: its process id and upgrade token.
    pub offer: (u32, u128),
    /// The peer's [`choice`], once it has come.
    pub choice: u8,
}

impl Handshake {
    /// `binding` stands for the connection's TLS session, if it has one. The `nonce` must be random.
    pub fn new(
        node: &NodeState,
        (role, purpose, token): (Role, Purpose, u128),
        binding: Option<[u8; BINDING_BYTES]>,
        nonce: [u8; 32],
        peer: String,
    ) -> Self {
        let NodeState { config, incarnation, .. } = node;
        let (has_secret, secret) = (config.secret.is_some(), config.secret.as_deref().unwrap_or_default());
        let (connections, liveness_timeout) = (config.connections as u8, config.liveness_timeout);
        let own = Hello {
            purpose,
            has_secret,
            connections,
            liveness_timeout,
            incarnation: *incarnation,
            nonce,
            token,
        };
        let own = own.encode();
        Self {
            role,
            peer,
            output: if role == Role::Dialer { own.into() } else { Vec::new() },
            input: Vec::new(),
            expected: Expected::Hello,
            transcript: Transcript { dialer: own, listener: own },
            key: binding.map_or(secret.into(), |binding| bound_secret(secret, &binding).into()),
            has_secret,
            is_in_tls: binding.is_some(),
            hello: None,
            has_proved: false,
            offer: (0, 0),
            choice: choice::DROP,
        }
    }

    /// The peer's hello, which must have come.
    pub fn hello(&self) -> &Hello {
        self.hello.as_ref().expect("a hello is the first message")
    }

    /// What is missing of the peer's next message. The owner must read no more, as frames may follow.
    pub fn wanted_bytes(&self) -> usize {
        let bytes = match self.expected {
            Expected::Hello => HELLO_BYTES,
            Expected::Proof => PROOF_BYTES,
            Expected::Welcome => WELCOME_BYTES,
            Expected::Choice => 1,
        };
        bytes - self.input.len()
    }

    /// Takes at most [`Handshake::wanted_bytes`]. True if they complete a message.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<bool> {
        self.input.extend_from_slice(bytes);
        if self.expected == Expected::Hello {
            check_magic(&self.input, &self.peer)?;
        }
        if self.wanted_bytes() > 0 {
            return Ok(false);
        }
        let message = std::mem::take(&mut self.input);
        match std::mem::replace(&mut self.expected, Expected::Choice) {
            Expected::Hello => self.on_hello(field(&message, 0))?,
            Expected::Proof => {
                self.has_proved = self.transcript.verify(Role::Dialer, &self.key, &field(&message, 0))
            }
            Expected::Welcome => self.on_welcome(&Welcome::decode(&field(&message, 0), &self.peer)?)?,
            Expected::Choice => self.choice = message[0],
        }
        Ok(true)
    }

    fn on_hello(&mut self, bytes: [u8; HELLO_BYTES]) -> Result<()> {
        if self.role == Role::Listener {
            // Even a peer of another version gets a hello, from which it can tell what is wrong.
            self.output.extend(self.transcript.listener);
            (self.transcript.dialer, self.expected) = (bytes, Expected::Proof);
        }
        self.hello.insert(Hello::decode(&bytes, &self.peer)?).check_secret(self.has_secret, &self.peer)?;
        if self.role == Role::Dialer {
            (self.transcript.listener, self.expected) = (bytes, Expected::Welcome);
            self.output.extend(self.transcript.prove(Role::Dialer, &self.key));
        }
        Ok(())
    }

    fn on_welcome(&mut self, welcome: &Welcome) -> Result<()> {
        welcome.status.check(&self.peer).map_err(|error| match welcome.status {
            Status::WrongSecret if self.is_in_tls => {
                error.reworded(error.kind(), "if they have, something on the way ends TLS")
            }
            _ => error,
        })?;
        if !self.transcript.verify(Role::Listener, &self.key, &welcome.proof) {
            return Err(denied(format!("{} could not prove that it knows the shared secret", self.peer)));
        }
        self.offer = (welcome.pid, welcome.token);
        Ok(())
    }

    /// The listener's answer to the proof. `admit` has the last word on a peer that knows the secret.
    /// `pid` and `token` go to one that it accepts.
    pub fn welcome(&mut self, pid: u32, token: u128, admit: impl FnOnce(&Hello) -> Status) -> Result<()> {
        let status = if self.has_proved { admit(self.hello()) } else { Status::WrongSecret };
        if status != Status::Accepted {
            self.output.extend(Welcome { status, pid: 0, token: 0, proof: [0; PROOF_BYTES] }.encode());
            return Err(denied(format!("{}: {status:?}", self.peer)));
        }
        let token = if self.hello().purpose == Purpose::Upgrade { token } else { 0 };
        let proof = self.transcript.prove(Role::Listener, &self.key);
        self.output.extend(Welcome { status, pid, token, proof }.encode());
        Ok(())
    }

    /// On TCP: the dialer's [`choice`] after the welcome, or the listener's answer to that.
    pub fn choose(&mut self, choice: u8) {
        self.output.push(choice);
    }
}
