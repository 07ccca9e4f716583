//! Reaching one of a server's addresses.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::TcpStream;

/// How long an address is tried alone before the next joins it, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);

/// Connects to whichever address answers first, so that one which never answers, as with broken
/// IPv6, costs a moment and not the whole timeout.
pub(super) async fn first_to_answer(
    addresses: &[SocketAddr],
) -> io::Result<(SocketAddr, TcpStream)> {
    let mut untried = addresses.iter().copied();
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("the host has no address");
    loop {
        if let Some(address) = untried.next() {
            attempts.push(async move { Ok((address, TcpStream::connect(address).await?)) });
        }
        tokio::select! {
            attempt = attempts.next() => match attempt {
                Some(Ok(connected)) => return Ok(connected),
                Some(Err(error)) => last_error = error,
                None => return Err(last_error),
            },
            () = tokio::time::sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}
