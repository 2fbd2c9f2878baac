//! A pass-through proxy for any number of connections, which records what the listener sends, and can
//! hold it up, change it or reset it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

use tidegate::Address;

use super::net::socket_of;

#[derive(Default)]
struct State {
    /// For each connection: what went towards the dialer, and both sockets.
    connections: Vec<(Vec<u8>, [TcpStream; 2])>,
    /// The place in that of a byte to change.
    change_at: Option<usize>,
    /// Nothing is passed on once this much has been.
    hold_at: Option<usize>,
    is_dropped: bool,
}

pub struct Tap {
    pub address: Address,
    shared: Arc<(Mutex<State>, Condvar)>,
}

impl Tap {
    pub fn new(target: &Address) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), socket_of(target));
        let address = format!("tcp://{}", listener.local_addr().unwrap()).parse().unwrap();
        let tap = Self { address, shared: Arc::default() };
        let shared = tap.shared.clone();
        std::thread::spawn(move || {
            for dialer in listener.incoming() {
                let mut state = shared.0.lock().unwrap();
                let (false, Ok(listener)) = (state.is_dropped, TcpStream::connect(target)) else { return };
                let ends = [dialer.unwrap(), listener];
                ends.iter().for_each(|end| end.set_nodelay(true).unwrap());
                let copies = || ends.each_ref().map(|end| end.try_clone().unwrap());
                let ([mut from, mut to], back, shared, index) =
                    (copies(), copies(), shared.clone(), state.connections.len());
                state.connections.push((Vec::new(), ends));
                std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
                std::thread::spawn(move || pass_back(back, index, &shared));
            }
        });
        tap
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

    /// Closes a connection with bytes unread, if there are any, which resets it.
    pub fn cut(&self, connection: usize) {
        let state = self.shared.0.lock().unwrap();
        state.connections[connection].1.iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
    }
}

fn pass_back([mut to, mut from]: [TcpStream; 2], index: usize, (state, changed): &(Mutex<State>, Condvar)) {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let is_held =
            |state: &mut State| state.hold_at.is_some_and(|at| state.connections[index].0.len() >= at);
        let mut state = changed.wait_while(state.lock().unwrap(), is_held).unwrap();
        let start = state.connections[index].0.len();
        if let Some(byte) = state.change_at.and_then(|at| buffer[..len].get_mut(at.checked_sub(start)?)) {
            *byte ^= 1;
        }
        state.connections[index].0.extend_from_slice(&buffer[..len]);
        drop(state);
        if to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

impl Drop for Tap {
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
