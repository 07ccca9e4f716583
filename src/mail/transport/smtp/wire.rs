//! Lines to and from an SMTP server.

use std::time::Duration;
use std::{fmt, io};

use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::reply::{Reply, SmtpStage};
use crate::mail::transport::{SendError, SendErrorKind};

const MAX_REPLY_BYTES: u64 = 64 * 1024;
const QUIT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A stream that says QUIT when it is dropped, if the server is waiting for a command.
pub(super) struct Wire {
    stream: BufReader<Box<dyn Stream>>,
    awaits_command: bool,
    /// How long the server may take to answer a command.
    pub timeout: Duration,
}

impl Wire {
    pub fn new(stream: impl Stream + 'static, timeout: Duration) -> Self {
        Self { stream: BufReader::new(Box::new(stream)), awaits_command: false, timeout }
    }

    /// The stream for a TLS handshake, or `None` if unread data is buffered. Data that was sent in
    /// clear before the handshake must not be mistaken for data that came over TLS.
    pub fn into_stream(mut self) -> Option<Box<dyn Stream>> {
        let stream = self.take_stream();
        stream.buffer().is_empty().then(|| stream.into_inner())
    }

    /// Whether the server has hung up or said something without being asked.
    pub fn has_spoken(&mut self) -> bool {
        self.stream.fill_buf().now_or_never().is_some()
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.awaits_command = false;
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// Sends a line, and reads the reply.
    pub async fn ask(&mut self, stage: SmtpStage, line: &str) -> Result<Reply, SendError> {
        self.ask_within(self.timeout, stage, line).await
    }

    /// Like [`ask`](Self::ask), with another time limit than that of a command.
    pub async fn ask_within(
        &mut self,
        limit: Duration,
        stage: SmtpStage,
        line: &str,
    ) -> Result<Reply, SendError> {
        let exchange = async {
            self.write(format!("{line}\r\n").as_bytes()).await?;
            self.read_reply(stage).await
        };
        timed(stage, limit, exchange).await
    }

    /// Reads a reply that no command has asked for, such as the greeting.
    pub async fn listen(&mut self, stage: SmtpStage) -> Result<Reply, SendError> {
        timed(stage, self.timeout, self.read_reply(stage)).await
    }

    async fn read_reply(&mut self, stage: SmtpStage) -> io::Result<Reply> {
        let mut lines = Vec::new();
        let mut reader = (&mut self.stream).take(MAX_REPLY_BYTES);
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
                // After 3xx the server waits for data, and after 221 or 421 it hangs up.
                self.awaits_command = !matches!(code, 221 | 300..400 | 421);
                return Ok(Reply { stage, code, lines });
            }
        }
    }

    fn take_stream(&mut self) -> BufReader<Box<dyn Stream>> {
        self.awaits_command = false;
        std::mem::replace(
            &mut self.stream,
            BufReader::with_capacity(1, Box::new(tokio::io::empty())),
        )
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        if !self.awaits_command {
            return;
        }
        // Written at once, since a process that is ending would never run the task below.
        if let Some(Ok(())) = self.write(b"QUIT\r\n").now_or_never()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut stream = self.take_stream();
            runtime.spawn(async move {
                let farewell = async {
                    stream.fill_buf().await?;
                    stream.shutdown().await
                };
                // Nothing depends on the answer.
                let _ = tokio::time::timeout(QUIT_TIMEOUT, farewell).await;
            });
        }
    }
}

/// Runs one stage under its deadline.
pub(super) async fn timed<T>(
    stage: SmtpStage,
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> Result<T, SendError> {
    // Once the server has seen something of the mail, the mail may be what breaks the connection.
    let kind =
        if stage.is_opening() { SendErrorKind::Unreachable } else { SendErrorKind::Temporary };
    let broke = |why: &dyn fmt::Display| SendError::new(kind, format_args!("{stage}: {why}"));
    match tokio::time::timeout(limit, work).await {
        Ok(result) => result.map_err(|error| broke(&error)),
        Err(_) => Err(broke(&format_args!("no answer within {limit:?}"))),
    }
}
