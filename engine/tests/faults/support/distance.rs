//! A proxy that adds a round trip's delay to thousands of connections.

use std::time::Duration;

use tidegate::Address;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpSocket, TcpStream};

use crate::common::handshake::socket_of;

/// An address that leads to `target`, at least `round_trip` away. It lasts as long as the process.
pub fn distant(target: &Address, round_trip: Duration) -> Address {
    let (socket, target) = (TcpSocket::new_v4().unwrap(), socket_of(target));
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = format!("tcp://{}", socket.local_addr().unwrap()).parse().unwrap();
    let serve = async move {
        let listener = socket.listen(4096).unwrap();
        loop {
            // On an overloaded host, attempts that were given up can hold all descriptors for a while.
            let Ok((near, _)) = listener.accept().await else {
                tokio::time::sleep(round_trip).await;
                continue;
            };
            tokio::spawn(async move {
                let Ok(far) = TcpStream::connect(target).await else { return };
                let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
                tokio::spawn(forward(from_near, to_far, round_trip / 2));
                forward(from_far, to_near, round_trip / 2).await;
            });
        }
    };
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(serve)
    });
    address
}

async fn forward(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let mut bytes = vec![0; 4096];
    let _ = to.as_ref().set_nodelay(true);
    while let Ok(len @ 1..) = from.read(&mut bytes).await {
        tokio::time::sleep(delay).await;
        if to.write_all(&bytes[..len]).await.is_err() {
            return;
        }
    }
}
