//! A proxy on loopback that makes the database far away, or the way to it thin.
//!
//! It runs on threads, since tokio's timer is a millisecond coarse. Each direction of a connection
//! has one that reads and one that writes later, so the delay does not limit the throughput.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mongodb::Database;
use relaybus::testing::MongoServer;

use crate::tick::now;

pub const ROUND_TRIP: Duration = Duration::from_millis(20);
/// The pieces of one connection that may be on their way at once.
const WINDOW: usize = 4096;
const PIECE_BYTES: usize = 64 << 10;
/// Connections take turns on a thin link by this much.
const THIN_PIECE_BYTES: usize = 4 << 10;
/// Where a command's name begins: after the header, the flags, and the start of the document.
const NAME_OFFSET: usize = 26;

pub struct Link {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    delay: Duration,
    /// For each direction, over all connections.
    bytes_per_second: Option<f64>,
    /// When the way to the server, and the way back, have carried all that they were given.
    free_at: [Mutex<Instant>; 2],
    commands: Mutex<Vec<(u64, String)>>,
    is_closed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    ToServer,
    ToClient,
}

impl Link {
    pub fn far(server: &MongoServer) -> Result<Self> {
        Self::open(server, ROUND_TRIP / 2, None)
    }

    pub fn thin(server: &MongoServer, bytes_per_second: f64) -> Result<Self> {
        Self::open(server, Duration::ZERO, Some(bytes_per_second))
    }

    fn open(server: &MongoServer, delay: Duration, bytes_per_second: Option<f64>) -> Result<Self> {
        let port = server.port().context("a link leads only to a server that was started here")?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let shared = Arc::new(Shared {
            delay,
            bytes_per_second,
            free_at: [Instant::now(); 2].map(Mutex::new),
            commands: Mutex::default(),
            is_closed: AtomicBool::new(false),
        });
        let link = Self { address: listener.local_addr()?, shared: shared.clone() };
        thread::spawn(move || {
            let is_open = |_: &_| !shared.is_closed.load(Ordering::Relaxed);
            for client in listener.incoming().take_while(is_open) {
                if let Err(error) = client.and_then(|client| shared.connect(client, port)) {
                    eprintln!("the link dropped a connection: {error}");
                }
            }
        });
        Ok(link)
    }

    pub fn uri_for(&self, db: &Database) -> String {
        format!("mongodb://{}/{}?directConnection=true", self.address, db.name())
    }

    /// The name of each command after the time at which it was sent, but for those that only monitor.
    pub fn commands(&self) -> Vec<(u64, String)> {
        let is_work = |name: &str| !["hello", "ismaster"].contains(&name.to_lowercase().as_str());
        let all = self.shared.commands.lock().unwrap();
        all.iter().filter(|(_, name)| is_work(name)).cloned().collect()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::Relaxed);
        // This wakes the listener.
        drop(TcpStream::connect(self.address));
    }
}

impl Shared {
    fn connect(self: &Arc<Self>, client: TcpStream, port: u16) -> io::Result<()> {
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        self.carry(client.try_clone()?, server.try_clone()?, Direction::ToServer);
        self.carry(server, client, Direction::ToClient);
        Ok(())
    }

    fn carry(self: &Arc<Self>, from: TcpStream, mut to: TcpStream, direction: Direction) {
        let (sender, pieces) = mpsc::sync_channel(WINDOW);
        let shared = self.clone();
        thread::spawn(move || shared.read(from, &sender, direction));
        thread::spawn(move || {
            let _ = pieces.iter().try_for_each(|(arrival, piece)| {
                sleep_until(arrival);
                to.write_all(&piece)
            });
            let _ = to.shutdown(Shutdown::Both);
        });
    }

    /// Passes on one message after another, until either side closes.
    fn read(
        &self,
        mut from: TcpStream,
        pieces: &mpsc::SyncSender<(Instant, Vec<u8>)>,
        direction: Direction,
    ) -> Result<()> {
        let piece_bytes = self.bytes_per_second.map_or(PIECE_BYTES, |_| THIN_PIECE_BYTES);
        loop {
            let mut length = [0; 4];
            from.read_exact(&mut length)?;
            let mut message = length.to_vec();
            message.resize((u32::from_le_bytes(length) as usize).max(length.len()), 0);
            from.read_exact(&mut message[length.len()..])?;
            if direction == Direction::ToServer {
                let name = message.iter().skip(NAME_OFFSET).take_while(|byte| **byte != 0);
                let name = name.map(|byte| char::from(*byte)).collect();
                self.commands.lock().unwrap().push((now(), name));
            }
            for piece in message.chunks(piece_bytes) {
                self.take_turn(piece.len(), direction);
                pieces.send((Instant::now() + self.delay, piece.to_vec()))?;
            }
        }
    }

    fn take_turn(&self, bytes: usize, direction: Direction) {
        let Some(bytes_per_second) = self.bytes_per_second else { return };
        let mut free_at = self.free_at[direction as usize].lock().unwrap();
        // A thread that wakes a little late takes up where the link came free.
        let start = (*free_at).max(Instant::now() - Duration::from_millis(1));
        let end = start + Duration::from_secs_f64(bytes as f64 / bytes_per_second);
        *free_at = end;
        drop(free_at);
        sleep_until(end);
    }
}

fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}
