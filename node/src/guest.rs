//! The node's end of the control tap.

use std::time::{Duration, SystemTime};

use bulkhead_protocol::{
    Env, Key, SandboxId,
    guest::{CONTROL, Channel, ImageSettings, PORT, Request, Wake},
};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    error::{Context, Error, Result},
    network::Namespace,
};

/// Generous, because an emulated guest on a busy host is slow but not broken.
pub const PATIENCE: Duration = Duration::from_secs(120);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// A guest that ignores connections must not use up the node's file descriptors.
const MAX_OPEN_ATTEMPTS: usize = 10;
/// A guest's clock is behind by as long as the time took to reach it, so a slow one is told again.
const MAX_CLOCK_LAG: Duration = Duration::from_millis(500);
const MAX_CLOCK_SETTINGS: usize = 3;

#[derive(Debug, Clone)]
pub struct Guest {
    pub namespace: Namespace,
    /// Cancelled when the VM stops. TCP would not notice: a tap without a VM just stays silent.
    pub gone: CancellationToken,
}

impl Guest {
    pub fn new(namespace: Namespace) -> Self {
        Self {
            namespace,
            gone: CancellationToken::new(),
        }
    }

    pub async fn connect(&self) -> Result<TcpStream> {
        self.within(PATIENCE, self.dial()).await
    }

    /// Sends a request that is answered by a plain "done". It is built once the guest has
    /// accepted, so that a time in it is fresh.
    pub async fn call(&self, patience: Duration, request: impl FnOnce() -> Request) -> Result<()> {
        let exchange = async {
            let stream = self.dial().await?;
            Ok(Channel::open(stream, request()).await?.done().await?)
        };
        self.within(patience, exchange).await
    }

    pub async fn wake(&self, sandbox: SandboxId, env: Env, authorities: &str) -> Result<()> {
        let wake = |unix_micros| {
            Request::Wake(Wake {
                unix_micros,
                entropy: Key::random(),
                sandbox,
                env,
                authorities: authorities.to_owned(),
            })
        };
        if self.tell_time(PATIENCE, wake).await? > MAX_CLOCK_LAG {
            self.set_clock(PATIENCE).await?;
        }
        Ok(())
    }

    pub async fn ping(self) -> Result<()> {
        self.call(PATIENCE, || Request::Ping).await
    }

    /// Waits for the boot and for the image's programs. If those fail, the guest is still of use.
    pub async fn boot(self) -> Result<()> {
        self.clone().ping().await?;
        let patience = ImageSettings::READY_WITHIN + PATIENCE;
        if let Err(error) = self.call(patience, || Request::Ready).await {
            // No tenant has touched this guest.
            tracing::warn!(?error, "a template's start or ready command failed");
            return self.ping().await;
        }
        Ok(())
    }

    /// Goes through a sandbox's first steps under a throwaway name, so that the real ones are quick.
    pub async fn rehearse(self, authorities: &str) -> Result<()> {
        self.wake(SandboxId::random(), Env::default(), authorities)
            .await?;
        self.call(PATIENCE, || Request::Rehearse).await
    }

    pub async fn set_clock(&self, patience: Duration) -> Result<()> {
        let request = |unix_micros| Request::SetClock { unix_micros };
        let settings = async {
            for _ in 0..MAX_CLOCK_SETTINGS {
                if self.tell_time(patience, request).await? <= MAX_CLOCK_LAG {
                    break;
                }
            }
            Ok(())
        };
        self.within(patience, settings).await
    }

    /// Returns how old the time was when the guest answered.
    async fn tell_time(
        &self,
        patience: Duration,
        request: impl FnOnce(u64) -> Request,
    ) -> Result<Duration> {
        let mut told = Instant::now();
        self.call(patience, || {
            told = Instant::now();
            request(now())
        })
        .await?;
        Ok(told.elapsed())
    }

    async fn within<T>(
        &self,
        patience: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match self.gone.run_until_cancelled(timeout(patience, work)).await {
            Some(finished) => finished.map_err(|_| Error::GuestSilent)?,
            None => Err(Error::NoSuchVm),
        }
    }

    /// A VM that has just started may drop a packet, and TCP would wait a second to repeat
    /// it. So further attempts join the first, which stays open in case the guest is only slow.
    async fn dial(&self) -> Result<TcpStream> {
        let mut attempts = FuturesUnordered::new();
        let mut retry = FIRST_RETRY;
        loop {
            let socket = self.namespace.tcp_socket().await?;
            // A socket that lingered after its VM had gone would keep the namespace alive.
            socket
                .set_zero_linger()
                .and_then(|()| socket.set_nodelay(true))
                .to("set up a socket")?;
            if attempts.len() == MAX_OPEN_ATTEMPTS {
                attempts.clear();
            }
            attempts.push(socket.connect((CONTROL.guest_address, PORT).into()));
            let connected = async {
                while let Some(attempt) = attempts.next().await {
                    if let Ok(stream) = attempt {
                        return Some(stream);
                    }
                }
                None
            };
            tokio::select! {
                Some(stream) = connected => return Ok(stream),
                () = sleep(retry) => retry = LONGEST_RETRY.min(retry * 2),
            }
        }
    }
}

fn now() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_micros().try_into().unwrap_or(u64::MAX)
}
