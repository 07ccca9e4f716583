//! Opening a connection: greeting, TLS and login. A refusal here is no mail's fault.

use std::io;
use std::net::{IpAddr, SocketAddr};

use tokio::net::{TcpStream, lookup_host};

use super::extensions::Extensions;
use super::login::{Login, is_refused_login};
use super::reply::SmtpStage;
use super::settings::{SmtpSettings, Tls, address_literal, is_loopback};
use super::wire::{Stream, Wire, timed};
use super::{dial, refusal};
use crate::mail::transport::SendError;
use crate::mail::transport::SendErrorKind::{Configuration, Unreachable};

/// How many of a server's addresses may take the connection and then fail to greet.
const MAX_GREETINGS: usize = 2;

pub(super) struct SmtpConnection {
    pub wire: Wire,
    pub extensions: Extensions,
    /// What we call ourselves in EHLO.
    own_name: String,
}

impl SmtpConnection {
    pub async fn open(settings: &SmtpSettings) -> Result<Self, SendError> {
        let resolving = lookup_host((settings.host.as_str(), settings.port));
        let addresses: Vec<_> =
            timed(SmtpStage::Connect, settings.connect_timeout, resolving).await?.collect();
        let has_token = matches!(settings.login, Some(Login::Token { .. }));
        match Self::open_at(&addresses, settings).await {
            // The token may have expired, and has been discarded. Some servers hang up after a
            // refusal, so the new token gets a new connection.
            Err(error) if has_token && is_refused_login(&error) => {
                Self::open_at(&addresses, settings).await
            }
            opened => opened,
        }
    }

    async fn open_at(addresses: &[SocketAddr], settings: &SmtpSettings) -> Result<Self, SendError> {
        let mut connection = Self::greeted(addresses, settings).await?;
        let mut is_private = settings.tls == Tls::Implicit;
        match (settings.tls, connection.extensions.starttls) {
            (Tls::Required, false) => {
                let problem = "the server does not offer STARTTLS; use smtps://, or add ?tls=none to send in clear";
                return Err(SendError::new(Configuration, problem));
            }
            (Tls::Required, true) => {
                connection = connection.start_tls(settings).await?;
                is_private = true;
            }
            (Tls::Opportunistic, true) => {
                let upgraded = connection.start_tls(settings).await;
                is_private = upgraded.is_ok();
                connection = match upgraded {
                    Ok(private) => private,
                    Err(_) => Self::greeted(addresses, settings).await?,
                };
            }
            (Tls::Opportunistic, false) | (Tls::Implicit | Tls::None, _) => {}
        }
        if let Some(login) = &settings.login {
            if !is_private && settings.tls != Tls::None && !is_loopback(&settings.host) {
                let problem = "TLS did not work, and the login would go in clear; add ?tls=none to allow that";
                return Err(SendError::new(Configuration, problem));
            }
            login.log_in(&mut connection.wire, &connection.extensions).await?;
        }
        Ok(connection)
    }

    async fn greeted(addresses: &[SocketAddr], settings: &SmtpSettings) -> Result<Self, SendError> {
        let mut untried = addresses.to_vec();
        let mut greetings = 0;
        loop {
            let dialing = dial::first_to_answer(&untried);
            let (address, stream) =
                timed(SmtpStage::Connect, settings.connect_timeout, dialing).await?;
            untried.retain(|other| *other != address);
            greetings += 1;
            let can_go_on = !untried.is_empty() && greetings < MAX_GREETINGS;
            match Self::greet(stream, settings).await {
                Err(error) if error.kind == Unreachable && can_go_on => {}
                greeted => return greeted,
            }
        }
    }

    async fn greet(stream: TcpStream, settings: &SmtpSettings) -> Result<Self, SendError> {
        // The final dot is three bytes, which would otherwise wait for an acknowledgement.
        let _ = stream.set_nodelay(true);
        let own_address = stream.local_addr().map_or(IpAddr::from([127, 0, 0, 1]), |own| own.ip());
        let own_name = settings.hello.clone().unwrap_or_else(|| address_literal(own_address));
        let mut wire = match settings.tls {
            Tls::Implicit => handshake(stream, settings).await?,
            _ => Wire::new(stream, settings.command_timeout),
        };
        refusal::check_opening(&wire.listen(SmtpStage::Greeting).await?)?;
        Self::hello(wire, own_name).await
    }

    async fn hello(mut wire: Wire, own_name: String) -> Result<Self, SendError> {
        let mut reply = wire.ask(SmtpStage::Hello, &format!("EHLO {own_name}")).await?;
        // RFC 5321, 3.2: a server that does not know EHLO gets HELO.
        if matches!(reply.code, 500 | 502) {
            reply = wire.ask(SmtpStage::Hello, &format!("HELO {own_name}")).await?;
        }
        refusal::check_opening(&reply)?;
        Ok(Self { wire, extensions: Extensions::read(&reply), own_name })
    }

    async fn start_tls(mut self, settings: &SmtpSettings) -> Result<Self, SendError> {
        refusal::check_opening(&self.wire.ask(SmtpStage::StartTls, "STARTTLS").await?)?;
        let tampered =
            || SendError::new(Configuration, "STARTTLS: more data came before the handshake");
        let stream = self.wire.into_stream().ok_or_else(tampered)?;
        Self::hello(handshake(stream, settings).await?, self.own_name).await
    }
}

async fn handshake(
    stream: impl Stream + 'static,
    settings: &SmtpSettings,
) -> Result<Wire, SendError> {
    let refused = |why: &str| SendError::new(Configuration, format_args!("TLS: {why}"));
    let connector = (**settings.connector).as_ref().map_err(|problem| refused(problem))?;
    let connecting = async {
        match connector.connect(settings.server_name.clone(), stream).await {
            // The TLS library itself refused, as for an untrusted certificate. That is a
            // configuration error, so keep it apart from the I/O errors that `timed` maps.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(Err(error)),
            other => other.map(Ok),
        }
    };
    let stream = timed(SmtpStage::Tls, settings.connect_timeout, connecting).await?;
    let stream = stream.map_err(|error| refused(&error.to_string()))?;
    Ok(Wire::new(stream, settings.command_timeout))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::AsyncWriteExt;
    use tokio::net::{TcpListener, TcpSocket};
    use tokio::time::timeout;

    use super::*;

    /// Opens a connection to a host whose first address is `first`, and whose second one works.
    async fn open_past(first: SocketAddr) -> io::Result<()> {
        let good = TcpListener::bind("127.0.0.1:0").await?;
        let addresses = [first, good.local_addr()?];
        let server = tokio::spawn(async move {
            let (mut stream, _) = good.accept().await?;
            stream.write_all(b"220 second\r\n250 second\r\n").await.map(|()| stream)
        });
        let settings = SmtpSettings::parse("smtp://127.0.0.1?timeout=1").unwrap();
        SmtpConnection::open_at(&addresses, &settings).await.unwrap();
        server.await?.map(drop)
    }

    #[tokio::test]
    async fn an_address_that_refuses_never_answers_or_never_greets_is_passed_over() -> io::Result<()>
    {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let first = socket.local_addr()?;
        open_past(first).await?;

        // The kernel takes the connection, and nobody greets.
        let _listener = socket.listen(1)?;
        open_past(first).await?;

        // Once the listener's backlog is full, the kernel no longer answers at all.
        let mut backlog = Vec::new();
        while let Ok(Ok(stream)) =
            timeout(Duration::from_millis(200), TcpStream::connect(first)).await
        {
            backlog.push(stream);
        }
        open_past(first).await
    }
}
