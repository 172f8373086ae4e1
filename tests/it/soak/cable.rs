//! A loopback TCP relay that can stall, cut or silence a connection at a chosen byte, and rewrite what passes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::book::Book;
use crate::support::certificates::SSL_REQUEST;
use crate::support::free_port;

const CANCEL_CODE: [u8; 4] = 80_877_102_u32.to_be_bytes();
/// More than a cancel request sends in TLS, with its handshake.
const LONGER_THAN_A_CANCEL: usize = 1500;
/// How long a silent connection stays open after one end has closed it, which is more than the pooler may wait.
const LINGER: Duration = Duration::from_secs(12);

/// Texts to replace on the way to the server, each by one of the same length so that the framing holds.
pub type Rewrites = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    Stall(Duration),
    Cut,
    /// Nothing more arrives, and nobody is told.
    Silence,
}

/// What is to happen to one direction of one connection, and after how many more bytes.
type Fuse = Mutex<Option<(usize, Harm)>>;

struct Connection {
    /// Counted from 1.
    number: usize,
    /// To the target, and from it.
    fuses: [Arc<Fuse>; 2],
    /// How many more bytes it must send before it may be harmed.
    spared_for: AtomicUsize,
}

struct Shared {
    name: &'static str,
    rewrites: Rewrites,
    book: Arc<Book>,
    fuses: Mutex<Vec<Weak<Fuse>>>,
    target: AtomicU16,
    accepted: AtomicUsize,
    /// The connections up to this number are silent.
    lost_up_to: AtomicUsize,
    mended: Notify,
}

pub struct Cable {
    pub port: u16,
    shared: Arc<Shared>,
    _listener: JoinSet<()>,
}

impl Cable {
    pub async fn to(target: u16, name: &'static str, rewrites: Rewrites, book: &Arc<Book>) -> Cable {
        let (fuses, accepted, lost_up_to, mended) = Default::default();
        let (book, target) = (book.clone(), target.into());
        let shared = Arc::new(Shared { name, rewrites, book, fuses, target, accepted, lost_up_to, mended });
        let (port, mut task) = (free_port(), JoinSet::new());
        let (listener, for_task) = (TcpListener::bind(("127.0.0.1", port)).await.unwrap(), shared.clone());
        task.spawn(async move {
            loop {
                let (near, _) = listener.accept().await.unwrap();
                tokio::spawn(for_task.clone().carry(near, for_task.accepted.fetch_add(1, SeqCst) + 1));
            }
        });
        Cable { port, shared, _listener: task }
    }

    /// Harms one direction of one open connection, which `pick` selects, once `after` more bytes have passed.
    pub fn harm(&self, pick: usize, after: usize, harm: Harm) {
        let mut fuses = self.shared.fuses.lock().unwrap();
        fuses.retain(|fuse| fuse.strong_count() > 0);
        if let Some(fuse) = fuses.get(pick % fuses.len().max(1)).and_then(Weak::upgrade) {
            *fuse.lock().unwrap() = Some((after, harm));
        }
    }

    /// Silences every connection, new ones too, until `lead_to`.
    pub fn lose_all(&self) {
        self.shared.lost_up_to.store(usize::MAX, SeqCst);
    }

    /// New connections go there, and the open ones are silent.
    pub fn lead_to(&self, target: u16) {
        self.shared.target.store(target, SeqCst);
        self.shared.lost_up_to.store(self.shared.accepted.load(SeqCst), SeqCst);
    }

    /// Calls off all harm that has not happened yet, and cuts the connections that have swallowed something.
    pub fn mend(&self) {
        self.shared.mended.notify_waiters();
        for fuse in self.shared.fuses.lock().unwrap().iter().filter_map(Weak::upgrade) {
            *fuse.lock().unwrap() = None;
        }
    }
}

impl Shared {
    async fn carry(self: Arc<Self>, mut near: TcpStream, number: usize) -> std::io::Result<()> {
        let mut far = TcpStream::connect(("127.0.0.1", self.target.load(SeqCst))).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let mut opening = [0; 8];
        near.read_exact(&mut opening).await?;
        // The end of a cancel's connection says that it has been acted on. A cut there would forge that word.
        let spared_for = match opening {
            _ if opening[4..] == CANCEL_CODE => usize::MAX,
            _ if opening == SSL_REQUEST => LONGER_THAN_A_CANCEL,
            _ => 1,
        };
        let connection = Connection { number, fuses: Default::default(), spared_for: spared_for.into() };
        self.note_sent(&connection, opening.len());
        far.write_all(&opening).await?;
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        let up = self.pump(from_near, to_far, &connection, 0);
        tokio::try_join!(up, self.pump(from_far, to_near, &connection, 1)).map(drop)
    }

    fn note_sent(&self, connection: &Connection, count: usize) {
        let before = connection.spared_for.load(SeqCst);
        connection.spared_for.store(before.saturating_sub(count), SeqCst);
        if (1..=count).contains(&before) {
            self.fuses.lock().unwrap().extend(connection.fuses.iter().map(Arc::downgrade));
        }
    }

    /// Drops all that comes, and passes no end on.
    async fn swallow(&self, mut from: ReadHalf<'_>) -> std::io::Result<()> {
        let linger = async {
            let _ = tokio::io::copy(&mut from, &mut tokio::io::sink()).await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! { () = linger => {}, () = self.mended.notified() => {} }
        Err(std::io::ErrorKind::ConnectionAborted.into())
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        connection: &Connection,
        direction: usize,
    ) -> std::io::Result<()> {
        let (fuse, rewrites) = (&connection.fuses[direction], [self.rewrites, &[]][direction]);
        let mut buffer = vec![0; 32 * 1024];
        loop {
            let read = from.read(&mut buffer).await;
            if connection.number <= self.lost_up_to.load(SeqCst) {
                return self.swallow(from).await;
            }
            let count = read?;
            if count == 0 {
                return to.shutdown().await;
            } else if direction == 0 {
                self.note_sent(connection, count);
            }
            let chunk = &mut buffer[..count];
            for (old, new) in rewrites {
                while let Some(at) = memchr::memmem::find(chunk, old.as_bytes()) {
                    chunk[at..at + old.len()].copy_from_slice(new.as_bytes());
                }
            }
            let Some((at, harm)) = burn(fuse, count) else {
                to.write_all(chunk).await?;
                continue;
            };
            to.write_all(&chunk[..at]).await?;
            let time = match harm {
                Harm::Stall(time) => time,
                Harm::Cut => {
                    self.book.count(format!("fault: {} connection cut", self.name));
                    return Err(std::io::ErrorKind::ConnectionAborted.into());
                }
                Harm::Silence => {
                    self.book.count(format!("fault: {} connection silenced", self.name));
                    return self.swallow(from).await;
                }
            };
            self.book.count(format!("fault: {} connection stalled", self.name));
            tokio::time::sleep(time).await;
            to.write_all(&chunk[at..]).await?;
        }
    }
}

/// Lets `count` bytes pass, and tells whether the harm falls among them, and where.
fn burn(fuse: &Fuse, count: usize) -> Option<(usize, Harm)> {
    let mut fuse = fuse.lock().unwrap();
    let (left, _) = fuse.as_mut()?;
    if *left >= count {
        *left -= count;
        return None;
    }
    fuse.take()
}
