//! Lines to and from an SMTP server.

use std::time::Duration;
use std::{fmt, io};

use futures::FutureExt;
use lettre::transport::smtp::response::Response;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::mail::transport::{SendError, SendErrorKind};

const MAX_REPLY_BYTES: u64 = 64 * 1024;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(super) struct Wire(BufReader<Box<dyn Stream>>);

pub(super) struct Reply {
    pub code: u16,
    /// Whatever is not printable ASCII has become `?`. The code alone decides.
    lines: Vec<String>,
}

impl Wire {
    pub fn new(stream: impl Stream + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    /// The stream, unless the server has sent more, which would pass for having come over TLS.
    pub fn into_stream(self) -> Option<Box<dyn Stream>> {
        self.0.buffer().is_empty().then(|| self.0.into_inner())
    }

    /// Whether the server has hung up or said something without being asked.
    pub fn has_spoken(&mut self) -> bool {
        self.0.fill_buf().now_or_never().is_some()
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await?;
        self.0.flush().await
    }

    /// Sends a command, which brings its own line end, and reads the reply.
    pub async fn ask(&mut self, command: String) -> io::Result<Reply> {
        self.write(command.as_bytes()).await?;
        self.reply().await
    }

    pub async fn reply(&mut self) -> io::Result<Reply> {
        let (mut lines, mut reader) = (Vec::new(), (&mut self.0).take(MAX_REPLY_BYTES));
        loop {
            let mut line = Vec::new();
            reader.read_until(b'\n', &mut line).await?;
            if !line.ends_with(b"\n") {
                let problem = if reader.limit() == 0 {
                    "the reply is too long"
                } else {
                    "the server hung up"
                };
                return Err(io::Error::other(problem));
            }
            let printable =
                |byte: &u8| if matches!(byte, b' '..=b'~') { char::from(*byte) } else { '?' };
            let line = String::from_iter(line.trim_ascii_end().iter().map(printable));
            let code = line
                .get(..3)
                .and_then(|code| code.parse().ok())
                .filter(|code| (200..600).contains(code));
            let (Some(code), None | Some(" " | "-")) = (code, line.get(3..4)) else {
                return Err(io::Error::other("the reply is not SMTP"));
            };
            lines.push(line.get(4..).unwrap_or_default().to_owned());
            if line.get(3..4) != Some("-") {
                return Ok(Reply { code, lines });
            }
        }
    }
}

impl Reply {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.code)
    }

    pub fn without_text(self) -> Self {
        Self { lines: Vec::new(), ..self }
    }

    pub fn text(&self) -> String {
        self.lines.join(" ")
    }

    /// The reply as `lettre` takes it.
    pub fn to_response(&self) -> Option<Response> {
        let code = format!("{} \r\n", self.code).parse::<Response>().ok()?.code();
        Some(Response::new(code, self.lines.clone()))
    }

    /// The error for a reply that was not the wanted one. `if_permanent` is what a 5xx means here.
    pub fn refusal(&self, stage: &str, if_permanent: SendErrorKind) -> SendError {
        let kind = match self.code {
            // Log in, or use TLS, first.
            530 | 534 | 535 | 538 => SendErrorKind::Auth,
            500.. => if_permanent,
            _ => SendErrorKind::Temporary,
        };
        SendError::new(
            kind,
            format_args!("{stage}: the server answered {} {}", self.code, self.text()),
        )
        .status(self.code)
    }
}

/// Runs one stage under its deadline. Before the final dot, a broken stage is merely temporary.
pub(super) async fn stage<T>(
    name: &str,
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> Result<T, SendError> {
    let broke = |why: &dyn fmt::Display| {
        SendError::new(SendErrorKind::Temporary, format_args!("{name}: {why}"))
    };
    match tokio::time::timeout(limit, work).await {
        Ok(result) => result.map_err(|error| broke(&error)),
        Err(_) => Err(broke(&format_args!("no answer within {limit:?}"))),
    }
}
