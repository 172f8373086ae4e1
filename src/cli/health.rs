//! `landlord health`: a liveness probe for images that hold no other program.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

use super::{ConfigPath, Outcome};
use crate::config::{Config, ConfigError};

const TIMEOUT: Duration = Duration::from_secs(3);

/// A GSSENCRequest, which the pooler declines at once, with no login and whatever its TLS settings.
const PROBE: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigPath,
}

#[derive(Debug, thiserror::Error)]
enum Unhealthy {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("the configuration has no `listen` address")]
    NoAddress,
    #[error("{0} does not answer: {1}")]
    NoAnswer(SocketAddr, io::Error),
}

/// Every failure is exit code 1, because Docker reserves 2.
pub(super) fn run(args: Args) -> Outcome {
    let checked = check(&args).inspect(|address| println!("{address} answers"));
    let checked = checked.inspect_err(|error| eprintln!("unhealthy: {error}"));
    Ok(if checked.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn check(args: &Args) -> Result<SocketAddr, Unhealthy> {
    let mut address = *Config::load_listen(&args.config.path)?.first().ok_or(Unhealthy::NoAddress)?;
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    probe(address).map(|()| address).map_err(|error| Unhealthy::NoAnswer(address, error))
}

fn probe(address: SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(&PROBE)?;
    let mut reply = [0];
    stream.read_exact(&mut reply)?;
    if reply == *b"N" { Ok(()) } else { Err(io::Error::other("the reply is not the pooler's")) }
}
