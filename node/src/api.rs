//! The routes that the server calls. [`bulkhead_protocol::node`] describes them.

use std::{io, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{delete, get, post, put},
};
use bulkhead_protocol::{
    BuildId, SandboxId, Slot, SnapshotId,
    guest::{MAX_DATA_BYTES, MAX_MESSAGE_BYTES},
    node::{
        Attach, Capture, Captured, ContainerId, Generation, Refusal, RefusalKind, Saved, Start,
        Started, Upload, Uploaded, Verdict, VmStatus,
    },
};
use futures::{FutureExt, StreamExt, TryStreamExt, future::OptionFuture};
use tokio::time::{Instant, sleep};
use tokio_util::{
    io::{ReaderStream, StreamReader},
    task::AbortOnDropHandle,
};

use crate::{
    Node,
    error::{Context, Error, Result},
    host,
};

const STORE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

type Shared = State<Arc<Node>>;
type Vm = Path<(SandboxId, Generation)>;

pub fn router(node: Arc<Node>) -> Router {
    let vm = Router::new()
        .route("/", put(start).delete(stop))
        .route("/pause", post(|node, vm| set_paused(node, vm, true)))
        .route("/unpause", post(|node, vm| set_paused(node, vm, false)))
        .route("/capture", post(capture))
        .route("/attach", post(attach))
        .route("/unmount", post(unmount))
        .route("/detach", post(detach))
        .route("/guest", post(tunnel));
    Router::new()
        .route("/v1/vms/{sandbox}", get(status))
        .route("/v1/vms/{sandbox}/saved", get(saved))
        .nest("/v1/vms/{sandbox}/{generation}", vm)
        .route("/v1/containers/{tenant}/{key_version}", delete(destroy))
        .route("/v1/snapshots/{snapshot}/upload", post(upload))
        .route("/v1/templates/{name}", delete(uninstall))
        .route("/v1/templates/{name}/{build}", put(install))
        .layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES))
        .with_state(node)
}

async fn start(
    State(node): Shared,
    Path((id, generation)): Vm,
    Json(start): Json<Start>,
) -> Result<Json<Started>> {
    node.with_sandbox(id, move |owner| Box::pin(owner.start(generation, start)))
        .await
        .map(Json)
}

async fn status(State(node): Shared, Path(id): Path<SandboxId>) -> Result<Json<Option<VmStatus>>> {
    node.with_sandbox(id, |owner| Box::pin(async { Ok(owner.status()) }))
        .await
        .map(Json)
}

async fn saved(State(node): Shared, Path(id): Path<SandboxId>) -> Json<Option<Saved>> {
    Json(node.saved.get(id))
}

async fn stop(State(node): Shared, Path((id, generation)): Vm) -> Result<Json<()>> {
    node.with_sandbox(id, move |owner| Box::pin(owner.stop(generation).map(Ok)))
        .await?;
    node.saved.forget(id, generation).map(Json)
}

async fn set_paused(
    State(node): Shared,
    Path((id, generation)): Vm,
    paused: bool,
) -> Result<Json<()>> {
    node.with_vm(id, generation, move |vm| Box::pin(vm.set_paused(paused)))
        .await
        .map(Json)
}

async fn capture(
    State(node): Shared,
    Path((id, generation)): Vm,
    Json(capture): Json<Capture>,
) -> Result<Json<Captured>> {
    node.with_vm(id, generation, |vm| Box::pin(vm.capture(capture)))
        .await
        .map(Json)
}

async fn attach(
    State(node): Shared,
    Path((id, generation)): Vm,
    Json(attach): Json<Attach>,
) -> Result<Json<()>> {
    node.with_vm(id, generation, |vm| Box::pin(vm.attach(attach)))
        .await
        .map(Json)
}

async fn unmount(
    State(node): Shared,
    Path((id, generation)): Vm,
    Json(slot): Json<Slot>,
) -> Result<Json<()>> {
    node.with_vm(id, generation, move |vm| Box::pin(vm.unmount(slot)))
        .await
        .map(Json)
}

async fn detach(
    State(node): Shared,
    Path((id, generation)): Vm,
    Json(slot): Json<Slot>,
) -> Result<Json<()>> {
    node.with_vm(id, generation, move |vm| Box::pin(vm.detach(slot)))
        .await
        .map(Json)
}

/// Splices the request and the response to a connection with the guest. The node, which is root,
/// does not look at what a guest says here: the unprivileged server parses it.
async fn tunnel(State(node): Shared, Path((id, generation)): Vm, body: Body) -> Result<Body> {
    let guest = node.sandboxes.guest(id, generation)?;
    node.lease.require().await?;
    let (from_guest, mut to_guest) = guest.connect().await?.into_split();

    let sending = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut from_server = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        // A broken connection shows in the response.
        let _ = tokio::io::copy_buf(&mut from_server, &mut to_guest).await;
        // The guest would take a half-closed connection for a caller that has hung up.
        to_guest.forget();
    }));
    let replies = ReaderStream::with_capacity(from_guest, MAX_DATA_BYTES).take_until(async move {
        let _sending = sending;
        guest.gone.cancelled().await;
    });
    Ok(Body::from_stream(replies))
}

async fn upload(
    State(node): Shared,
    Path(id): Path<SnapshotId>,
    Json(upload): Json<Upload>,
) -> Result<Json<Uploaded>> {
    // In a task of its own, or a caller that hangs up could leave the container half open.
    let opening = tokio::spawn({
        let (storage, keys) = (node.storage.clone(), upload.keys.clone());
        async move { storage.open(&keys).await }
    });
    let container = opening.await.to("open a container")??;
    let (store, directory) = node.store.tenant_and_directory(&upload.keys).await;
    let full = OptionFuture::from(directory.map(|directory| at_reserve(&node, directory)));
    let uploading = container
        .snapshots
        .upload(&store, id, &upload.parts, upload.verify);
    tokio::select! {
        biased;
        Some(()) = full => Err(Error::StoreFull),
        uploaded = container.while_in_use(uploading) => uploaded.map(Json),
    }
}

/// The store may share the containers' disk, and a full disk would turn them all read-only. One
/// upload can be larger than the reserve, so this goes on looking.
async fn at_reserve(node: &Node, dir: &std::path::Path) {
    // A store that cannot be measured is unreachable, which the upload reports.
    while !host::available_disk_bytes(dir).is_ok_and(|free| free < node.storage.reserve_bytes) {
        sleep(STORE_CHECK_INTERVAL).await;
    }
}

async fn install(
    State(node): Shared,
    Path((name, build)): Path<(String, BuildId)>,
    disk: Body,
) -> Result<Json<()>> {
    let built = &node.templates.built;
    let full = at_reserve(&node, built.dir());
    let disk = StreamReader::new(disk.into_data_stream().map_err(io::Error::other));
    built.install(&name, build, disk, full).await.map(Json)
}

async fn uninstall(State(node): Shared, Path(name): Path<String>) -> Result<Json<()>> {
    node.templates.built.remove(&name).await.map(Json)
}

async fn destroy(State(node): Shared, Path(id): Path<ContainerId>) -> Result<Json<()>> {
    let destroying = tokio::spawn(async move {
        node.storage
            .obey(id, Verdict::Destroy, Instant::now())
            .await
    });
    destroying.await.to("destroy a container")?.map(Json)
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let logged = self.for_log();
        let refusal = Refusal::from(self);
        if refusal.kind == RefusalKind::Internal {
            tracing::error!(error = logged, "an operation failed");
            return (StatusCode::INTERNAL_SERVER_ERROR, Json(refusal)).into_response();
        }
        tracing::info!(reason = logged, "refused an operation");
        (StatusCode::CONFLICT, Json(refusal)).into_response()
    }
}
