//! A relay on loopback that can lead elsewhere or fall silent, while its TCP goes on acknowledging.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicUsize};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::support::free_port;

#[derive(Default)]
struct State {
    target: AtomicU16,
    accepted: AtomicUsize,
    /// Connections are numbered from 1, and these are silent for good.
    lost_up_to: AtomicUsize,
}

pub struct Link {
    ip: &'static str,
    pub port: u16,
    state: Arc<State>,
    _listener: JoinSet<()>,
}

impl Link {
    pub async fn to(target: u16) -> Link {
        Link::at("127.0.0.1", free_port(), target).await
    }

    pub async fn at(ip: &'static str, port: u16, target: u16) -> Link {
        let state = Arc::new(State { target: target.into(), ..State::default() });
        let (listener, shared) = (TcpListener::bind((ip, port)).await.unwrap(), state.clone());
        let mut task = JoinSet::new();
        task.spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let number = shared.accepted.fetch_add(1, SeqCst) + 1;
                tokio::spawn(shared.clone().carry(near, number));
            }
        });
        Link { ip, port, state, _listener: task }
    }

    pub fn host(&self) -> String {
        format!("{}:{}", self.ip, self.port)
    }

    pub fn accepted(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    /// For new connections.
    pub fn lead_to(&self, port: u16) {
        self.state.target.store(port, SeqCst);
    }

    /// The open connections fall silent, as when a NAT forgets them. New ones work.
    pub fn lose_open(&self) {
        self.state.lost_up_to.store(self.accepted(), SeqCst);
    }

    pub fn lose_all(&self) {
        self.state.lost_up_to.store(usize::MAX, SeqCst);
    }
}

impl State {
    async fn carry(self: Arc<Self>, mut near: TcpStream, number: usize) -> std::io::Result<()> {
        let mut far = TcpStream::connect(("127.0.0.1", self.target.load(SeqCst))).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        tokio::try_join!(self.pump(from_near, to_far, number), self.pump(from_far, to_near, number)).map(drop)
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        number: usize,
    ) -> std::io::Result<()> {
        let mut buffer = vec![0; 32 * 1024];
        loop {
            let read = from.read(&mut buffer).await;
            if number <= self.lost_up_to.load(SeqCst) {
                return std::future::pending().await;
            }
            match read? {
                0 => return to.shutdown().await,
                count => to.write_all(&buffer[..count]).await?,
            }
        }
    }
}
