//! `bulkhead sandbox forward`.

use std::{
    io::{self, Write},
    net::{IpAddr, Ipv4Addr},
    num::NonZeroU16,
    time::Duration,
};

use anyhow::{Context, Result};
use bulkhead_protocol::SandboxId;
use futures::{StreamExt, stream::FuturesUnordered};
use reqwest::Method;
use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, TcpStream},
};

use super::{Client, output::complain};
use crate::signals::stop_token;

const BUFFER_BYTES: usize = 64 * 1024;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Forward {
    sandbox: SandboxId,
    /// The sandbox's port, and the one here if it differs; 0 picks a free one
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, NonZeroU16),
    /// Where to listen. Whoever can connect there needs no credential
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST.into())]
    bind: IpAddr,
}

fn ports(text: &str) -> Result<(u16, NonZeroU16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.parse().ok().zip(remote.parse().ok());
    ports.ok_or("a port is a number from 1 to 65535")
}

impl Forward {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (sandbox, (local, remote)) = (self.sandbox, self.ports);
        let (client, stop) = (client.for_upgrades()?, stop_token()?);
        // A wrong id or key is reported now, and not at the first connection.
        let route = format!("ports/{remote}");
        client.sandbox(Method::GET, sandbox, &route).send().await?;
        let listener = TcpListener::bind((self.bind, local)).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on port {local}; choose another, as in 0:{remote}")
        })?;
        let address = listener.local_addr()?;
        writeln!(
            io::stdout(),
            "Forwarding {address} to port {remote} of {sandbox}"
        )?;

        let route = format!("{route}/tunnel");
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                () = stop.cancelled() => return Ok(()),
                Some(()) = connections.next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => connections.push(carry(&client, sandbox, &route, stream)),
                    // Out of descriptors, which passes.
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
                },
            }
        }
    }
}

async fn carry(client: &Client, sandbox: SandboxId, route: &str, mut stream: TcpStream) {
    let call = client.sandbox(Method::GET, sandbox, route);
    let is_whole = match call.upgrade("bulkhead-tcp").await {
        Ok(mut tunnel) => {
            let _ = stream.set_nodelay(true);
            let size = BUFFER_BYTES;
            let copied = copy_bidirectional_with_sizes(&mut stream, &mut tunnel, size, size);
            copied.await.is_ok()
        }
        Err(error) => {
            complain(&error);
            false
        }
    };
    if !is_whole {
        // A reset, so that half a download does not pass for a whole one.
        let _ = stream.set_zero_linger();
    }
}
