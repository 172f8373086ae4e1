//! A loopback TCP relay that can stall or cut a connection at a chosen byte, and rewrite what passes.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::book::Book;
use crate::support::free_port;

const CANCEL_CODE: [u8; 4] = 80_877_102_u32.to_be_bytes();

/// Texts to replace on the way to the server, each by one of the same length so that the framing holds.
pub type Rewrites = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    Stall(Duration),
    Cut,
}

/// What is to happen to one direction of one connection, and after how many more bytes.
type Fuse = Mutex<Option<(usize, Harm)>>;

struct Shared {
    name: &'static str,
    rewrites: Rewrites,
    book: Arc<Book>,
    fuses: Mutex<Vec<Weak<Fuse>>>,
}

pub struct Cable {
    pub port: u16,
    shared: Arc<Shared>,
    _listener: JoinSet<()>,
}

impl Cable {
    pub async fn to(target: u16, name: &'static str, rewrites: Rewrites, book: &Arc<Book>) -> Cable {
        let shared = Arc::new(Shared { name, rewrites, book: book.clone(), fuses: Mutex::default() });
        let (port, mut task) = (free_port(), JoinSet::new());
        let (listener, for_task) = (TcpListener::bind(("127.0.0.1", port)).await.unwrap(), shared.clone());
        task.spawn(async move {
            loop {
                let (near, _) = listener.accept().await.unwrap();
                tokio::spawn(for_task.clone().carry(near, target));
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

    /// Calls off all harm that has not happened yet.
    pub fn mend(&self) {
        for fuse in self.shared.fuses.lock().unwrap().iter().filter_map(Weak::upgrade) {
            *fuse.lock().unwrap() = None;
        }
    }
}

impl Shared {
    async fn carry(self: Arc<Self>, mut near: TcpStream, target: u16) -> std::io::Result<()> {
        let mut far = TcpStream::connect(("127.0.0.1", target)).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let mut opening = [0; 8];
        near.read_exact(&mut opening).await?;
        let fuses = [Arc::<Fuse>::default(), Arc::default()];
        // The end of a cancel's connection says that it has been acted on. A cut there would forge that word.
        if opening[4..] != CANCEL_CODE {
            self.fuses.lock().unwrap().extend(fuses.iter().map(Arc::downgrade));
        }
        far.write_all(&opening).await?;
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        let up = self.pump(from_near, to_far, &fuses[0], self.rewrites);
        tokio::try_join!(up, self.pump(from_far, to_near, &fuses[1], &[])).map(drop)
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        fuse: &Fuse,
        rewrites: Rewrites,
    ) -> std::io::Result<()> {
        let mut buffer = vec![0; 32 * 1024];
        loop {
            let count = from.read(&mut buffer).await?;
            if count == 0 {
                return to.shutdown().await;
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
            let Harm::Stall(time) = harm else {
                self.book.count(format!("fault: {} connection cut", self.name));
                return Err(std::io::ErrorKind::ConnectionAborted.into());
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
