//! Passing sealed objects between a node and the store.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use bulkhead_protocol::NodeId;
use bulkhead_store::{Name, Objects, Store};
use nix::sys::statvfs::statvfs;
use prometheus_client::{metrics::counter::Counter, registry::Registry};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::access::{self, Write};
use crate::{App, Code, Error, Result};

/// How many objects a server moves at once. Nearly all are chunks of a mebibyte or less.
const TRANSFERS: usize = 256;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// The directory may share its disk with the database, and with a node's containers.
const RESERVE_BYTES: u64 = 2 << 30;

#[derive(Debug)]
pub(super) struct Relay {
    transfers: Semaphore,
    read_bytes: Counter,
    written_bytes: Counter,
}

impl Relay {
    pub fn new(registry: &mut Registry) -> Self {
        let (read_bytes, written_bytes) = (Counter::default(), Counter::default());
        let help = "What nodes have read from the store through this server";
        registry.register("store_read_bytes", help, read_bytes.clone());
        let help = "What nodes have written to the store through this server";
        registry.register("store_written_bytes", help, written_bytes.clone());
        Self {
            transfers: Semaphore::new(TRANSFERS),
            read_bytes,
            written_bytes,
        }
    }

    async fn turn(&self) -> Result<SemaphorePermit<'_>> {
        self.transfers.acquire().await.map_err(Error::internal)
    }
}

/// Nothing if the store lacks the object.
pub(crate) async fn read(app: &App, node: NodeId, name: &Name) -> Result<Option<Vec<u8>>> {
    let relay = &app.store.relay;
    let _turn = relay.turn().await?;
    access::check_read(app, node, name).await?;
    let sealed = app.store.get()?.sealed(name.path.as_ref()).await;
    let sealed = sealed.map_err(Error::store)?;
    (relay.read_bytes).inc_by(sealed.as_ref().map_or(0, Vec::len) as u64);
    Ok(sealed)
}

pub(crate) async fn size(app: &App, node: NodeId, name: &Name) -> Result<Option<u64>> {
    let _turn = app.store.relay.turn().await?;
    access::check_read(app, node, name).await?;
    let store = reachable(app).await?;
    store.size(&name.path).await.map_err(Error::store)
}

/// A move need not wait for this: it waits for the operation that asked the node to write.
pub(crate) async fn write(app: &App, node: NodeId, name: &Name, body: Body) -> Result<()> {
    let relay = &app.store.relay;
    let _turn = relay.turn().await?;
    access::check_write(app, node, name).await?;
    let sealed = timeout(BODY_TIMEOUT, to_bytes(body, name.max_bytes as usize)).await;
    let sealed = sealed.ok().and_then(Result::ok);
    let sealed = sealed.ok_or_else(|| Error::invalid("the object is too large, or broke off"))?;
    // Again, so that a node cannot keep its access by sending slowly.
    let allowed = access::check_write(app, node, name).await?;
    let store = reachable(app).await?;
    if allowed == Write::IfAbsent && (store.size(&name.path).await.map_err(Error::store)?).is_some()
    {
        return Ok(());
    }
    check_room(&store).await?;
    let bytes = sealed.len() as u64;
    let written = store.write(&name.path, sealed.into()).await;
    written.map_err(Error::store)?;
    relay.written_bytes.inc_by(bytes);
    Ok(())
}

async fn reachable(app: &App) -> Result<Store> {
    let store = app.store.get()?;
    store.check_reachable().await.map_err(Error::store)?;
    Ok(store)
}

async fn check_room(store: &Store) -> Result<()> {
    let Some(directory) = store.directory().map(ToOwned::to_owned) else {
        return Ok(());
    };
    let disk = tokio::task::spawn_blocking(move || statvfs(&directory)).await;
    let disk = disk.map_err(Error::internal)?.map_err(Error::internal)?;
    if disk.blocks_available() * disk.fragment_size() < RESERVE_BYTES {
        let detail = "the snapshot store's disk is down to its reserve";
        return Err(Error::new(Code::StoreUnavailable, detail));
    }
    Ok(())
}
