//! A volume's files, for the holder of its token.

use axum::{
    Router,
    body::{Body, HttpBody},
    extract::{FromRequestParts, Request, State},
    http::{StatusCode, request::Parts},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::get,
};
use bulkhead_protocol::{VolumeId, guest::FileKind};
use serde::Deserialize;
use serde_json::{Value, json};

use super::wire::{download, timestamp};
use crate::{
    App, Caller, Code, Error, Result,
    api::{
        auth,
        extract::{Json, Path, Query},
        stream::upload,
    },
    files::{File, Labels, Target, UPLOAD_PATIENCE},
    guest::{self, MAX_PATH_BYTES, check_text},
    sandboxes::tokens::{self, Purpose},
    volumes::access,
};

pub(super) fn routes(app: &App) -> Router<App> {
    Router::new()
        .route("/volumecontent/{id}/file", get(read).put(write))
        .route("/volumecontent/{id}/dir", get(list).post(make_directory))
        .route(
            "/volumecontent/{id}/path",
            get(stat).patch(change).delete(remove),
        )
        .route_layer(from_fn_with_state(app.clone(), gate))
}

async fn gate(
    State(app): State<App>,
    Path(id): Path<VolumeId>,
    request: Request,
    next: Next,
) -> Response {
    let token = auth::bearer(request.headers())
        .unwrap_or_default()
        .to_owned();
    let caller = tokens::identify(&app, id, Purpose::Volume, &token).await;
    auth::by_token(&app, caller, request, next).await
}

/// A path in a volume.
struct Place {
    top: Target,
    /// The names on the way from the top.
    names: Vec<String>,
}

#[derive(Deserialize)]
struct PathQuery {
    path: String,
}

impl FromRequestParts<App> for Place {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let caller = Caller::from_request_parts(parts, app).await?;
        let Path(id) = Path::from_request_parts(parts, app).await?;
        let Query(PathQuery { path }) = Query::from_request_parts(parts, app).await?;
        check_text("path", &*path, MAX_PATH_BYTES)?;
        let top = access::open(app, &caller, id).await?;
        let names = names_in(&path);
        Ok(Self { top, names })
    }
}

/// `..` stops at the top.
fn names_in(path: &str) -> Vec<String> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name.to_owned()),
        }
    }
    names
}

impl Place {
    fn target(&self) -> Target {
        self.at_depth(self.names.len())
    }

    fn at_depth(&self, depth: usize) -> Target {
        let names = self.names.iter().take(depth).map(String::as_str);
        let path: Vec<_> = [&*self.top.location.path]
            .into_iter()
            .chain(names)
            .collect();
        self.top.at(path.join("/"))
    }

    async fn describe(&self) -> Result<Json<Value>> {
        Ok(Json(self.entry(self.target().stat().await?)))
    }

    fn entry(&self, file: File) -> Value {
        let path = file.path.strip_prefix(&self.top.location.path);
        let path = path.filter(|path| !path.is_empty()).unwrap_or("/");
        let time = |seconds| timestamp(guest::time(i128::from(seconds) * 1_000_000));
        let mut entry = json!({
            "name": if path == "/" { path } else { &file.name },
            "type": match file.kind {
                _ if file.symlink_target.is_some() => "symlink",
                FileKind::File => "file",
                FileKind::Directory => "directory",
                FileKind::Other => "unknown",
            },
            "path": path,
            "size": file.bytes,
            "mode": file.mode,
            "uid": file.details.uid,
            "gid": file.details.gid,
            "atime": time(file.details.accessed_unix_seconds),
            "mtime": timestamp(file.modified_at),
            "ctime": time(file.details.changed_unix_seconds),
        });
        if let Some(target) = file.symlink_target {
            entry["target"] = json!(target);
        }
        entry
    }

    /// Makes the missing directories down to `depth`, and returns the owner for what goes in the
    /// last. Unless the caller names one, a new entry belongs to whom its directory does.
    async fn make_directories(&self, depth: usize, new: Attributes) -> Result<(u32, u32)> {
        let mut existing = depth;
        let above = loop {
            match self.at_depth(existing).stat_if_there().await? {
                Some(found) => break found.details,
                None => existing = existing.checked_sub(1).ok_or_else(guest::nonsense)?,
            }
        };
        let (uid, gid) = (new.uid.unwrap_or(above.uid), new.gid.unwrap_or(above.gid));
        for directory in (existing + 1..=depth).map(|depth| self.at_depth(depth)) {
            directory.clone().make_directory().await?;
            (directory.set_attributes(Some(uid), Some(gid), new.mode)).await?;
        }
        Ok((uid, gid))
    }

    fn parent_depth(&self) -> usize {
        self.names.len().saturating_sub(1)
    }

    async fn check_free(&self) -> Result<()> {
        match self.target().stat_if_there().await? {
            Some(_) => Err(Error::new(
                Code::Conflict,
                "the path exists already; pass `force`",
            )),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
struct Attributes {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

#[derive(Deserialize)]
struct Options {
    #[serde(default)]
    force: bool,
    depth: Option<u32>,
}

async fn read(place: Place) -> Result<Response> {
    download(place.target()).await
}

async fn write(
    Query(new): Query<Attributes>,
    Query(options): Query<Options>,
    place: Place,
    body: Body,
) -> Result<(StatusCode, Json<Value>)> {
    if !options.force {
        place.check_free().await?;
    }
    let owner = Attributes { mode: None, ..new };
    let (uid, gid) = place.make_directories(place.parent_depth(), owner).await?;
    let (bytes, data) = (body.size_hint().exact(), upload(body, UPLOAD_PATIENCE));
    (place.target().write(new.mode, bytes, Labels::new(), data)).await?;
    (place
        .target()
        .set_attributes(Some(uid), Some(gid), new.mode))
    .await?;
    Ok((StatusCode::CREATED, place.describe().await?))
}

async fn list(Query(options): Query<Options>, place: Place) -> Result<Json<Value>> {
    let files = place.target().walk(options.depth.unwrap_or(1)).await?;
    let entries = files.into_iter().map(|file| place.entry(file));
    Ok(Json(
        entries.filter(|it| it["path"] != "/lost+found").collect(),
    ))
}

async fn make_directory(
    Query(new): Query<Attributes>,
    Query(options): Query<Options>,
    place: Place,
) -> Result<(StatusCode, Json<Value>)> {
    if !options.force {
        place.check_free().await?;
        place.at_depth(place.parent_depth()).stat().await?;
    }
    place.make_directories(place.names.len(), new).await?;
    let made = place.target().stat().await?;
    if made.kind != FileKind::Directory {
        return Err(Error::new(Code::Conflict, "a file has that path"));
    }
    Ok((StatusCode::CREATED, Json(place.entry(made))))
}

async fn stat(place: Place) -> Result<Json<Value>> {
    place.describe().await
}

async fn change(place: Place, Json(new): Json<Attributes>) -> Result<Json<Value>> {
    (place.target().set_attributes(new.uid, new.gid, new.mode)).await?;
    place.describe().await
}

async fn remove(place: Place) -> Result<StatusCode> {
    if place.names.is_empty() {
        return Err(Error::invalid("a volume's top directory cannot be removed"));
    }
    place.target().remove(true).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_above_the_top() {
        assert_eq!(names_in("/../../etc/./x//../passwd/"), ["etc", "passwd"]);
        assert!(names_in("a/../..").is_empty());
    }
}
