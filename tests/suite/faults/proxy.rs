//! A loopback proxy that can cut a client off from its server, or pass for a load balancer.

use mongodb::bson::{Document, oid::ObjectId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Up,
    /// Connections are closed.
    Down,
    /// Connections stay open, and nothing passes.
    Silent,
}

pub struct Proxy {
    pub port: u16,
    link: watch::Sender<Link>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server_port: u16) -> Self {
        Self::start(server_port, None).await
    }

    /// For a client with `loadBalanced=true`, whose transactions each keep a connection.
    pub async fn balancing(server_port: u16) -> Self {
        Self::start(server_port, Some(ObjectId::new())).await
    }

    async fn start(server_port: u16, service: Option<ObjectId>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (link, state) = watch::channel(Link::Up);
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server_port, service, state.clone()));
            }
        });
        Self { port, link, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

async fn relay(
    mut client: TcpStream,
    server_port: u16,
    service: Option<ObjectId>,
    mut link: watch::Receiver<Link>,
) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", server_port)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    if let Some(service) = service
        && greet_as(service, &mut client, &mut server).await.is_none()
    {
        return;
    }
    tokio::select! {
        biased;
        _ = link.wait_for(|link| *link != Link::Up) => {}
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
    }
    let _ = link.wait_for(|link| *link != Link::Silent).await;
}

/// Passes on a connection's handshake, and adds to the answer what a load balancer's `mongos` would.
async fn greet_as(service: ObjectId, client: &mut TcpStream, server: &mut TcpStream) -> Option<()> {
    /// The header after its length, the flags, and the kind of the one section.
    const BEFORE_DOCUMENT: usize = 12 + 4 + 1;
    write_message(server, &read_message(client).await?).await?;
    let mut answer = read_message(server).await?;
    let mut hello = Document::from_reader(&answer.split_off(BEFORE_DOCUMENT)[..]).ok()?;
    hello.insert("serviceId", service);
    hello.to_writer(&mut answer).ok()?;
    write_message(client, &answer).await
}

async fn read_message(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut message = vec![0; stream.read_u32_le().await.ok()? as usize - 4];
    stream.read_exact(&mut message).await.ok().map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> Option<()> {
    let length = (message.len() as u32 + 4).to_le_bytes();
    stream.write_all(&[&length, message].concat()).await.ok()
}
