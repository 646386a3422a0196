//! `filesystem.Filesystem`: everything about files but their contents.

use axum::{
    Router,
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use bulkhead_protocol::guest::{FileChange, FileEvent, FileKind};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Session,
    rpc::{self, Next},
};
use crate::{
    App, Code, Error, Result,
    api::extract::Json,
    e2b::wire::timestamp,
    files::{File, Target, Watcher},
};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/MakeDir", post(make_directory))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/Remove", post(remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch))
        .route("/filesystem.Filesystem/CreateWatcher", post(add_watcher))
        .route(
            "/filesystem.Filesystem/GetWatcherEvents",
            post(read_watcher),
        )
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove_watcher))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct At {
    #[serde(default)]
    path: String,
}

async fn stat(session: Session, Json(At { path }): Json<At>) -> Result<Json<Value>> {
    described(session.file(path)).await
}

async fn make_directory(session: Session, Json(At { path }): Json<At>) -> Result<Response> {
    let target = session.file(path);
    match target.clone().stat_if_there().await? {
        None => target.clone().make_directory().await?,
        Some(found) if found.kind == FileKind::Directory => {
            let exists = json!({ "code": "already_exists", "message": "the directory exists" });
            return Ok((StatusCode::CONFLICT, Json(exists)).into_response());
        }
        Some(found) => return Err(not_a_directory(&found)),
    }
    Ok(described(target).await?.into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Move {
    source: String,
    destination: String,
}

async fn rename(session: Session, Json(request): Json<Move>) -> Result<Json<Value>> {
    let source = session.file(request.source);
    source.move_to(request.destination.clone()).await?;
    described(session.file(request.destination)).await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListDir {
    path: String,
    depth: u32,
}

async fn list(session: Session, Json(request): Json<ListDir>) -> Result<Json<Value>> {
    let files = session.file(request.path).walk(request.depth).await?;
    Ok(Json(
        json!({ "entries": files.into_iter().map(entry).collect::<Value>() }),
    ))
}

async fn remove(session: Session, Json(At { path }): Json<At>) -> Result<Json<Value>> {
    if path.is_empty() {
        return Err(Error::invalid("`path` is empty"));
    }
    match session.file(path).remove(true).await {
        Err(error) if error.code != Code::FileNotFound => Err(error),
        _ => Ok(Json(json!({}))),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// They always are.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

async fn watch(session: Session, body: Body) -> Result<Response> {
    let request: Watch = rpc::request(body).await?;
    let target = directory(&session, request.path).await?;
    let changes = target
        .watch(request.recursive, request.include_entry)
        .await?;
    let messages = changes
        .and_then(async |change| Ok(stream::iter(events(change)?).map(Ok)))
        .try_flatten()
        .map_ok(|event| json!({ "filesystem": event }));
    let messages = stream::iter([Ok(json!({ "start": {} }))]).chain(messages);
    Ok(rpc::replies(
        messages.map_ok(Next::Message),
        json!({ "keepalive": {} }),
    ))
}

async fn add_watcher(session: Session, Json(request): Json<Watch>) -> Result<Json<Value>> {
    let target = directory(&session, request.path).await?;
    let id = target.keep_watch(request.recursive, request.include_entry);
    Ok(Json(json!({ "watcherId": id.await? })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Named {
    watcher_id: String,
}

impl Named {
    fn watcher(self, session: Session) -> Result<Watcher> {
        Ok(Watcher {
            id: (self.watcher_id.parse()).map_err(|_| Error::not_found("watcher"))?,
            app: session.app,
            caller: session.caller,
            sandbox: session.sandbox,
        })
    }
}

async fn read_watcher(session: Session, Json(named): Json<Named>) -> Result<Json<Value>> {
    let changes = named.watcher(session)?.changes().await?.into_iter();
    let events: Vec<_> = changes.map(events).collect::<Result<_>>()?;
    Ok(Json(json!({ "events": events.concat() })))
}

async fn remove_watcher(session: Session, Json(named): Json<Named>) -> Result<Json<Value>> {
    named.watcher(session)?.remove().await?;
    Ok(Json(json!({})))
}

async fn directory(session: &Session, path: String) -> Result<Target> {
    let target = session.file(path);
    match target.clone().stat().await? {
        found if found.kind == FileKind::Directory => Ok(target),
        found => Err(not_a_directory(&found)),
    }
}

fn not_a_directory(file: &File) -> Error {
    Error::invalid(format!("{} is not a directory", file.path))
}

/// E2B writes an upload in place, so its watchers wait for each of the steps that one takes.
fn events(event: FileEvent) -> Result<Vec<Value>> {
    let kinds: &[_] = match event.change {
        FileChange::Created if event.whole => &["CREATE", "CHMOD", "WRITE"],
        FileChange::Created => &["CREATE"],
        FileChange::Written => &["WRITE"],
        FileChange::Removed => &["REMOVE"],
        FileChange::Renamed => &["RENAME"],
        FileChange::Attributes => &["CHMOD"],
        FileChange::Overflow => {
            let detail = "the directory changed faster than its watch could follow; list it again";
            return Err(Error::new(Code::Conflict, detail));
        }
    };
    let found = event.entry.map(File::try_from).transpose()?.map(entry);
    let name = Some(&*event.relative).filter(|name| !name.is_empty());
    let describe = |kind| {
        let mut event =
            json!({ "name": name.unwrap_or("."), "type": format!("EVENT_TYPE_{kind}") });
        if let Some(found) = &found {
            event["entry"] = found.clone();
        }
        event
    };
    Ok(kinds.iter().map(describe).collect())
}

async fn described(target: Target) -> Result<Json<Value>> {
    Ok(Json(json!({ "entry": entry(target.stat().await?) })))
}

fn entry(file: File) -> Value {
    let (kind, letter) = match file.kind {
        FileKind::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        // The SDKs hide an entry without a type.
        FileKind::Other if file.symlink_target.is_some() => ("FILE_TYPE_SYMLINK", 'L'),
        FileKind::File | FileKind::Other => ("FILE_TYPE_FILE", '-'),
    };
    let mut entry = json!({
        "name": file.name,
        "type": kind,
        "path": file.path,
        "size": file.bytes.to_string(),
        "mode": file.mode & 0o777,
        "permissions": permissions(letter, file.mode),
        "owner": file.owner,
        "group": file.group,
        "modifiedTime": timestamp(file.modified_at),
        "metadata": file.details.labels,
    });
    if let Some(target) = file.details.resolved.or(file.symlink_target) {
        (entry["symlinkTarget"], entry["isSymlink"]) = (json!(target), json!(true));
    }
    entry
}

fn permissions(kind: char, mode: u32) -> String {
    let bits = (0..9).rev().zip("rwxrwxrwx".chars());
    let letters = bits.map(|(bit, letter)| if mode >> bit & 1 == 1 { letter } else { '-' });
    [kind].into_iter().chain(letters).collect()
}
