//! `/files`: the contents of files, in and out.

use axum::{
    body::{Body, HttpBody},
    http::{HeaderMap, HeaderName, header},
    response::Response,
};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use multer::{Constraints, Multipart};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Session;
use crate::{
    Code, Error, Result,
    api::{
        self,
        extract::{Json, Query},
    },
    e2b::wire,
    files::{Labels, Target, UPLOAD_PATIENCE},
    images,
};

const LABEL_PREFIX: &str = "x-metadata-";
const MAX_FILES: usize = 100_000;

#[derive(Deserialize)]
pub struct Where {
    path: Option<String>,
    username: Option<String>,
}

impl Where {
    /// A signature covers the user in the query, and no other.
    fn apply(self, mut session: Session) -> (Session, Option<String>) {
        session.user = self.username.filter(|name| !name.is_empty());
        (session, self.path.filter(|path| !path.is_empty()))
    }
}

pub(super) async fn download(session: Session, Query(query): Query<Where>) -> Result<Response> {
    let (session, path) = query.apply(session);
    wire::download(session.file(path.ok_or_else(no_path)?)).await
}

pub(super) async fn upload(
    session: Session,
    Query(query): Query<Where>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>> {
    let ((session, path), labels) = (query.apply(session), labels(&headers)?);
    let text = |name: HeaderName| headers.get(name).and_then(|value| value.to_str().ok());
    let (bytes, data) = decoded(text(header::CONTENT_ENCODING), body)?;
    let Some(form) = text(header::CONTENT_TYPE).filter(|kind| kind.starts_with("multipart/"))
    else {
        let target = session.file(path.ok_or_else(no_path)?);
        return Ok(Json(vec![write(target, bytes, labels, data).await?]));
    };

    let boundary = multer::parse_boundary(form).map_err(bad_form)?;
    let only_files = Constraints::new().allowed_fields(vec!["file"]);
    let mut form = Multipart::with_constraints(data, boundary, only_files);
    let mut written = Vec::new();
    while let Some(part) = form.next_field().await.map_err(bad_form)? {
        if written.len() == MAX_FILES {
            let detail = format!("an upload can have {MAX_FILES} files; those were written");
            return Err(Error::new(Code::TooLarge, detail));
        }
        let path = match &path {
            Some(_) if !written.is_empty() => {
                return Err(Error::invalid("with `path`, an upload has one file"));
            }
            Some(path) => path,
            None => part.file_name().ok_or_else(no_path)?,
        };
        let target = session.file(path.to_owned());
        written.push(write(target, None, labels.clone(), part.map_err(bad_form)).await?);
    }
    Ok(Json(written))
}

async fn write(
    target: Target,
    bytes: Option<u64>,
    labels: Labels,
    data: impl Stream<Item = Result<Bytes>>,
) -> Result<Value> {
    target.clone().write(None, bytes, labels, data).await?;
    let file = target.stat().await?;
    let mut written = json!({ "name": file.name, "path": file.path, "type": "file" });
    if !file.details.labels.is_empty() {
        written["metadata"] = json!(file.details.labels);
    }
    Ok(written)
}

type Decoded = (Option<u64>, BoxStream<'static, Result<Bytes>>);

/// The body's bytes, and how many they are if that is known.
fn decoded(encoding: Option<&str>, body: Body) -> Result<Decoded> {
    let bytes = body.size_hint().exact();
    let data = api::stream::upload(body, UPLOAD_PATIENCE).boxed();
    match encoding {
        None | Some("identity") => Ok((bytes, data)),
        Some("gzip") => Ok((None, images::uncompressed("the upload", data))),
        Some(_) => Err(Error::invalid("`Content-Encoding` can only be `gzip`")),
    }
}

fn labels(headers: &HeaderMap) -> Result<Labels> {
    let labelled = (headers.iter())
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix(LABEL_PREFIX)?, value)));
    labelled
        .map(|(name, value)| match value.to_str() {
            Ok(value) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
            _ => Err(Error::invalid(
                "metadata must have a name, and a value in ASCII",
            )),
        })
        .collect()
}

fn no_path() -> Error {
    Error::invalid("name the file in `path`")
}

/// The parser's own message may quote the form.
fn bad_form(_: multer::Error) -> Error {
    Error::invalid("the form broke off or is malformed; it can only have parts named `file`")
}
