//! Opening a connection: greeting, TLS and login. A refusal here is no mail's fault.

use std::io;

use lettre::transport::smtp::authentication::{Credentials, Mechanism};
use lettre::transport::smtp::commands::{Auth, Ehlo, Starttls};
use lettre::transport::smtp::extension::{Extension, ServerInfo};
use tokio::net::TcpStream;

use super::settings::{Settings, Tls};
use super::wire::{Stream, Wire, stage};
use crate::mail::transport::SendErrorKind::{self, Configuration};
use crate::mail::transport::{SendError, is_loopback};

pub(super) struct Connection {
    pub wire: Wire,
    pub server: ServerInfo,
}

impl Connection {
    pub async fn open(settings: &Settings) -> Result<Self, SendError> {
        let mut connection = Self::greeted(settings).await?;
        let mut is_private = settings.tls == Tls::Implicit;
        match (settings.tls, connection.server.supports_feature(Extension::StartTls)) {
            (Tls::Required, false) => {
                let problem = "the server does not offer STARTTLS; use smtps://, or add ?tls=none to send in clear";
                return Err(SendError::new(Configuration, problem));
            }
            (Tls::Required, true) => {
                (connection, is_private) = (connection.start_tls(settings).await?, true)
            }
            (Tls::Opportunistic, true) => match connection.start_tls(settings).await {
                Ok(private) => (connection, is_private) = (private, true),
                Err(_) => connection = Self::greeted(settings).await?,
            },
            (Tls::Opportunistic, false) | (Tls::Implicit | Tls::None, _) => {}
        }
        if let Some(credentials) = &settings.credentials {
            if !is_private && settings.tls != Tls::None && !is_loopback(&settings.host) {
                let problem = "TLS did not work, and the password would go in clear; add ?tls=none to allow that";
                return Err(SendError::new(Configuration, problem));
            }
            connection.log_in(credentials, settings).await?;
        }
        Ok(connection)
    }

    async fn greeted(settings: &Settings) -> Result<Self, SendError> {
        let connecting = TcpStream::connect((settings.host.as_str(), settings.port));
        let stream = stage("connect", settings.connect_timeout, connecting).await?;
        // The final dot is three bytes, which would otherwise wait for an acknowledgement.
        let _ = stream.set_nodelay(true);
        let mut wire = match settings.tls {
            Tls::Implicit => handshake(stream, settings).await?,
            _ => Wire::new(stream),
        };
        let greeting = stage("greeting", settings.command_timeout, wire.reply()).await?;
        if !greeting.is_success() {
            return Err(greeting.refusal("greeting", Configuration));
        }
        Self::hello(wire, settings).await
    }

    async fn hello(mut wire: Wire, settings: &Settings) -> Result<Self, SendError> {
        let ehlo = Ehlo::new(settings.hello.clone()).to_string();
        let reply = stage("EHLO", settings.command_timeout, wire.ask(ehlo)).await?;
        let response = reply.to_response().filter(|_| reply.is_success());
        let server = response.and_then(|response| ServerInfo::from_response(&response).ok());
        Ok(Self { wire, server: server.ok_or_else(|| reply.refusal("EHLO", Configuration))? })
    }

    async fn start_tls(mut self, settings: &Settings) -> Result<Self, SendError> {
        let reply =
            stage("STARTTLS", settings.command_timeout, self.wire.ask(Starttls.to_string()))
                .await?;
        if !reply.is_success() {
            return Err(reply.refusal("STARTTLS", Configuration));
        }
        let tampered =
            || SendError::new(Configuration, "STARTTLS: more data came before the handshake");
        let stream = self.wire.into_stream().ok_or_else(tampered)?;
        Self::hello(handshake(stream, settings).await?, settings).await
    }

    async fn log_in(
        &mut self,
        credentials: &Credentials,
        settings: &Settings,
    ) -> Result<(), SendError> {
        let misfit = |why: &str| SendError::new(Configuration, format_args!("AUTH: {why}"));
        let mechanism = self.server.get_auth_mechanism(&[Mechanism::Plain, Mechanism::Login]);
        let mechanism = mechanism
            .ok_or_else(|| misfit("the server offers neither PLAIN nor LOGIN; check the URL"))?;
        let mut command = Auth::new(mechanism, credentials.clone(), None).ok();
        // LOGIN takes three turns, and PLAIN one.
        for _ in 0..3 {
            let Some(next) = command else { break };
            let reply =
                stage("AUTH", settings.command_timeout, self.wire.ask(next.to_string())).await?;
            if reply.code != 334 {
                return if reply.is_success() {
                    Ok(())
                } else {
                    // Its text may quote the command, and with it the password.
                    Err(reply.without_text().refusal("AUTH", SendErrorKind::Auth))
                };
            }
            let answer = |challenge| {
                Auth::new_from_response(mechanism, credentials.clone(), &challenge).ok()
            };
            command = reply.to_response().and_then(answer);
        }
        Err(misfit("the server's challenge makes no sense"))
    }
}

async fn handshake(stream: impl Stream + 'static, settings: &Settings) -> Result<Wire, SendError> {
    let connecting = async {
        match settings.connector.connect(settings.server_name.clone(), stream).await {
            // The TLS library's own verdict, such as a certificate that is not trusted.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(Err(error)),
            other => other.map(Ok),
        }
    };
    let stream = stage("TLS", settings.connect_timeout, connecting).await?;
    stream
        .map(Wire::new)
        .map_err(|error| SendError::new(Configuration, format_args!("TLS: {error}")))
}
