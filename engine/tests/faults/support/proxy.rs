//! A pass-through proxy for any number of connections, which records what the listener sends, and can
//! hold it up, change it, cut it into pieces, stop it or reset it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

use tidegate::Address;

use crate::common::handshake::socket_of;

/// A direction through a [`Proxy`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Towards {
    Listener,
    Dialer,
}

#[derive(Default)]
struct State {
    /// For each connection: what went towards the dialer, and both sockets.
    connections: Vec<(Vec<u8>, [TcpStream; 2])>,
    /// The place in that of a byte to change.
    change_at: Option<usize>,
    /// Nothing is passed on once this much has been.
    hold_at: Option<usize>,
    stopped: Vec<Towards>,
    is_dropped: bool,
}

pub struct Proxy {
    pub address: Address,
    shared: Arc<(Mutex<State>, Condvar)>,
}

impl Proxy {
    pub fn new(target: &Address) -> Self {
        Self::in_pieces(target, 32 << 10)
    }

    /// Each write is of 1 to `max_bytes` bytes.
    pub fn in_pieces(target: &Address, max_bytes: usize) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), socket_of(target));
        let address = format!("tcp://{}", listener.local_addr().unwrap()).parse().unwrap();
        let proxy = Self { address, shared: Arc::default() };
        let shared = proxy.shared.clone();
        std::thread::spawn(move || {
            for dialer in listener.incoming() {
                let mut state = shared.0.lock().unwrap();
                let (false, Ok(listener)) = (state.is_dropped, TcpStream::connect(target)) else { return };
                let ends = [dialer.unwrap(), listener];
                ends.iter().for_each(|end| end.set_nodelay(true).unwrap());
                for way in [Towards::Listener, Towards::Dialer] {
                    let (from, index, shared) = (way as usize, state.connections.len(), shared.clone());
                    let ends = [from, 1 - from].map(|end| ends[end].try_clone().unwrap());
                    std::thread::spawn(move || forward(ends, way, index, max_bytes, &shared));
                }
                state.connections.push((Vec::new(), ends));
            }
        });
        proxy
    }

    /// What each connection has carried towards the dialer.
    pub fn seen(&self) -> Vec<Vec<u8>> {
        self.shared.0.lock().unwrap().connections.iter().map(|(bytes, _)| bytes.clone()).collect()
    }

    pub fn connections(&self) -> usize {
        self.shared.0.lock().unwrap().connections.len()
    }

    pub fn carried_bytes(&self, connection: usize) -> usize {
        self.shared.0.lock().unwrap().connections[connection].0.len()
    }

    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    pub fn change_byte(&self, at: usize) {
        self.shared.0.lock().unwrap().change_at = Some(at);
    }

    pub fn hold_at(&self, at: Option<usize>) {
        self.shared.0.lock().unwrap().hold_at = at;
        self.shared.1.notify_all();
    }

    /// Forwards nothing more that way, not even a close.
    pub fn stop(&self, way: Towards) {
        self.shared.0.lock().unwrap().stopped.push(way);
    }

    /// Closes a connection with bytes unread, if there are any, which resets it.
    pub fn cut(&self, connection: usize) {
        let state = self.shared.0.lock().unwrap();
        state.connections[connection].1.iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
    }
}

fn forward(
    [mut from, mut to]: [TcpStream; 2],
    way: Towards,
    index: usize,
    max_bytes: usize,
    (state, changed): &(Mutex<State>, Condvar),
) {
    let mut buffer = vec![0; max_bytes];
    loop {
        let len = from.read(&mut buffer[..fastrand::usize(1..=max_bytes)]).unwrap_or(0);
        let mut state = state.lock().unwrap();
        if state.stopped.contains(&way) {
            return;
        }
        if way == Towards::Dialer && len > 0 {
            let is_held =
                |state: &mut State| state.hold_at.is_some_and(|at| state.connections[index].0.len() >= at);
            state = changed.wait_while(state, is_held).unwrap();
            let start = state.connections[index].0.len();
            if let Some(byte) = state.change_at.and_then(|at| buffer[..len].get_mut(at.checked_sub(start)?)) {
                *byte ^= 1;
            }
            state.connections[index].0.extend_from_slice(&buffer[..len]);
        }
        drop(state);
        if len == 0 || to.write_all(&buffer[..len]).is_err() {
            let _ = to.shutdown(Shutdown::Write);
            return;
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let count = {
            let mut state = self.shared.0.lock().unwrap();
            state.is_dropped = true;
            state.connections.len()
        };
        self.hold_at(None);
        (0..count).for_each(|connection| self.cut(connection));
        // This ends the thread that accepts.
        let _ = TcpStream::connect(socket_of(&self.address));
    }
}
