//! An SMTP server on loopback that misbehaves on cue.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use relaybus::mail::Smtp;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::support::Log;

#[derive(Clone, Copy, Debug)]
pub enum Act {
    Reply(&'static [u8]),
    /// Answers as usual, after this long on Tokio's clock.
    ReplyAfter(Duration),
    /// Answers as usual, and then hangs up.
    ThenHangUp,
    HangUp,
    Stall,
}

/// Logs each command, "connect", "closed", and "accepted" for each mail that it took.
pub struct Server {
    pub log: Log,
    pub port: u16,
    state: Arc<Mutex<State>>,
    _accepting: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    /// What to do once at "greeting", at "dot", at "empty line", or at a command that begins with the text.
    cues: Vec<(&'static str, Act)>,
    bodies: Vec<String>,
}

impl Server {
    pub async fn start() -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub fn on(listener: TcpListener) -> Self {
        let port = listener.local_addr().unwrap().port();
        let log = Log::default();
        let state = Arc::<Mutex<State>>::default();
        let shared = (log.clone(), state.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (log, state) = shared.clone();
                tokio::spawn(async move {
                    converse(stream, log.clone(), state).await;
                    log.push("closed");
                });
            }
        });
        Self { log, port, state, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn once(&self, cue: &'static str, act: Act) {
        self.state.lock().unwrap().cues.push((cue, act));
    }

    pub fn has_played_every_cue(&self) -> bool {
        self.state.lock().unwrap().cues.is_empty()
    }

    /// Every mail that came with its final dot, whatever the answer was.
    pub fn bodies(&self) -> Vec<String> {
        self.state.lock().unwrap().bodies.clone()
    }

    pub fn url(&self, password: &str) -> String {
        format!("smtp://user:{password}@127.0.0.1:{}", self.port)
    }

    pub fn transport(&self) -> Smtp {
        Smtp::from_url(&self.url("right")).unwrap()
    }
}

async fn converse(stream: TcpStream, log: Log, state: Arc<Mutex<State>>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut stream = BufReader::new(stream);
    let mut stage = String::from("greeting");
    log.push("connect");
    loop {
        let usual: &[u8] = match stage.as_str() {
            "greeting" => b"220 script",
            "QUIT" => b"221 bye",
            "DATA" => b"354 go on",
            // `\0user\0right`
            "AUTH PLAIN AHVzZXIAcmlnaHQ=" => b"235 welcome",
            other if other.starts_with("AUTH") => b"535 wrong password",
            other if other.starts_with("EHLO") => b"250-script\r\n250 AUTH PLAIN",
            _ => b"250 ok",
        };
        let act = {
            let cues = &mut state.lock().unwrap().cues;
            cues.iter().position(|(cue, _)| stage.starts_with(cue)).map(|at| cues.remove(at).1)
        };
        let reply = match act {
            Some(Act::Reply(reply)) => reply,
            Some(Act::HangUp) => return None,
            Some(Act::Stall) => {
                return tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok().map(drop);
            }
            Some(Act::ReplyAfter(wait)) => {
                tokio::time::sleep(wait).await;
                usual
            }
            Some(Act::ThenHangUp) | None => usual,
        };
        if stage == "dot" && reply.starts_with(b"250") {
            log.push("accepted");
        }
        stream.write_all(&[reply, b"\r\n"].concat()).await.ok()?;
        if matches!(act, Some(Act::ThenHangUp)) {
            return None;
        }
        stage = read_line(&mut stream).await?;
        if reply.starts_with(b"354") {
            let mut body = String::new();
            while stage != "." {
                body += &format!("{}\r\n", stage.strip_prefix('.').unwrap_or(&stage));
                stage = read_line(&mut stream).await?;
            }
            state.lock().unwrap().bodies.push(body);
            stage = "dot".into();
        }
        if stage.is_empty() {
            stage = "empty line".into();
        }
        log.push(&stage);
    }
}

async fn read_line(stream: &mut BufReader<TcpStream>) -> Option<String> {
    let mut line = String::new();
    stream.read_line(&mut line).await.ok()?;
    line.strip_suffix("\r\n").map(Into::into)
}
