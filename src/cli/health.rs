//! `landlord health`: a liveness probe for images that hold no other program.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

use super::{ConfigPath, Outcome};
use crate::config::Config;

const PATIENCE: Duration = Duration::from_secs(3);

/// A GSSENCRequest, which the pooler declines at once, with no login and whatever its TLS settings.
const PROBE: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigPath,
}

/// Every failure is exit code 1, because Docker reserves 2.
pub(super) fn run(args: Args) -> Outcome {
    match check(&args) {
        Ok(address) => println!("{address} answers"),
        Err(error) => {
            eprintln!("unhealthy: {error}");
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn check(args: &Args) -> Result<SocketAddr, String> {
    let listen = Config::load_listen(&args.config.path).map_err(|error| error.to_string())?;
    let mut address = *listen.first().ok_or("the configuration has no `listen` address")?;
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    probe(address).map(|()| address).map_err(|error| format!("{address} does not answer: {error}"))
}

fn probe(address: SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&PROBE)?;
    let mut reply = [0];
    stream.read_exact(&mut reply)?;
    if reply == *b"N" { Ok(()) } else { Err(io::Error::other("the reply is not the pooler's")) }
}
