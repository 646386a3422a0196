//! Files.

use std::pin::pin;

use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_protocol::guest::FileKind;
use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Context, Effect, Id, MAX_PICTURE_BYTES, Picture, Tool, excerpt::whole_characters};
use crate::{
    Error, Result,
    files::{Labels, Location, Target},
    paging::PageQuery,
    sandboxes::within,
};

const DEFAULT_READ_BYTES: u32 = 64 * 1024;
const MAX_READ_BYTES: u32 = 1024 * 1024;
const PAGE_SIZE: u32 = 200;

fn target(cx: Context, sandbox: &Id, path: String, user: Option<String>) -> Result<Target> {
    Ok(Target {
        app: cx.app,
        caller: cx.caller,
        sandbox: sandbox.get()?,
        location: Location {
            path,
            user,
            unchecked: false,
        },
    })
}

/// Read a file in a sandbox. Text comes as text, a PNG, JPEG, GIF or WebP picture as an image, and
/// anything else as base64. A long file comes in parts: call again with `next_offset`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Read {
    #[schema(inline)]
    sandbox_id: Id,
    /// Absolute, or relative to the user's home.
    path: String,
    /// How many bytes to skip.
    offset: Option<u64>,
    /// The most bytes to return: 65536 by default, and at most 1048576.
    max_bytes: Option<u32>,
    /// Whose permissions apply, such as `root`. The default is the template's user.
    user: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
pub(super) struct Part {
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    /// In place of `text`, if this part is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    /// The size of the whole file, where it is known.
    file_bytes: Option<u64>,
    /// The `offset` of the next part. Null at the file's end.
    next_offset: Option<u64>,
    #[serde(skip)]
    picture: Option<Picture>,
}

impl Tool for Read {
    const NAME: &str = "read_file";
    const TITLE: &str = "Read a file";
    const EFFECT: Effect = Effect::Reads;
    type Output = Part;

    async fn call(self, cx: Context) -> Result<Part> {
        let most = self.max_bytes.unwrap_or(DEFAULT_READ_BYTES);
        // Less than a character would never advance.
        let most = within("max_bytes", most, 4..=MAX_READ_BYTES)? as usize;
        let offset = self.offset.unwrap_or(0);
        let (file_bytes, contents) = target(cx, &self.sandbox_id, self.path, self.user)?
            .read()
            .await?;
        let may_show = offset == 0 && file_bytes.is_some_and(|size| size <= MAX_PICTURE_BYTES);
        let picture_in = |bytes: &[u8]| picture_type(bytes).filter(|_| may_show);
        let (mut contents, mut bytes, mut to_skip) = (pin!(contents), Vec::new(), offset);
        while (bytes.len() <= most || picture_in(&bytes).is_some())
            && let Some(chunk) = contents.try_next().await?
        {
            let skipped = chunk.len().min(to_skip.try_into().unwrap_or(usize::MAX));
            to_skip -= skipped as u64;
            bytes.extend_from_slice(&chunk[skipped..]);
        }
        let mut part = Part {
            file_bytes,
            ..Part::default()
        };
        if let Some(mime_type) = picture_in(&bytes) {
            let data = BASE64_STANDARD.encode(bytes);
            part.picture = Some(Picture { mime_type, data });
            return Ok(part);
        }
        let has_more = bytes.len() > most;
        let mut taken = &bytes[..most.min(bytes.len())];
        match str::from_utf8(if has_more {
            whole_characters(taken)
        } else {
            taken
        }) {
            Ok(text) => (part.text, taken) = (Some(text.into()), text.as_bytes()),
            Err(_) => part.base64 = Some(BASE64_STANDARD.encode(taken)),
        }
        part.next_offset = has_more.then(|| offset + taken.len() as u64);
        Ok(part)
    }

    fn pictures(part: &mut Part) -> Vec<Picture> {
        Vec::from_iter(part.picture.take())
    }
}

fn picture_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => Some("image/webp"),
        _ => None,
    }
}

/// Write a file in a sandbox, replacing any that is there. Missing folders are made.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Write {
    #[schema(inline)]
    sandbox_id: Id,
    /// Absolute, or relative to the user's home.
    path: String,
    /// All that the file is to hold.
    content: String,
    /// `content` is the base64 of a binary file.
    is_base64: Option<bool>,
    /// Whose permissions apply, such as `root`. The default is the template's user.
    user: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Written {
    file_bytes: u64,
}

impl Tool for Write {
    const NAME: &str = "write_file";
    const TITLE: &str = "Write a file";
    const EFFECT: Effect = Effect::Destroys;
    type Output = Written;

    async fn call(self, cx: Context) -> Result<Written> {
        let mut bytes = self.content.into_bytes();
        if self.is_base64 == Some(true) {
            // `base64` wraps its lines.
            bytes.retain(|byte| !byte.is_ascii_whitespace());
            let decoded = BASE64_STANDARD.decode(bytes);
            bytes = decoded.map_err(|_| Error::invalid("`content` is not base64"))?;
        }
        let file_bytes = bytes.len() as u64;
        let target = target(cx, &self.sandbox_id, self.path, self.user)?;
        target
            .write(
                None,
                Some(file_bytes),
                Labels::new(),
                stream::iter([Ok(bytes.into())]),
            )
            .await?;
        Ok(Written { file_bytes })
    }
}

/// List one folder of a sandbox, by name. To search below it, run `find` with run_command.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    #[schema(inline)]
    sandbox_id: Id,
    /// The default is the user's home.
    path: Option<String>,
    /// The `next_cursor` of the call before.
    cursor: Option<String>,
    /// Whose permissions apply, such as `root`. The default is the template's user.
    user: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Folder {
    #[schema(inline)]
    entries: Vec<Listed>,
    /// The `cursor` for more, if there are more.
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Listed {
    path: String,
    #[schema(inline)]
    kind: FileKind,
    bytes: u64,
}

impl Tool for List {
    const NAME: &str = "list_files";
    const TITLE: &str = "List files";
    const EFFECT: Effect = Effect::Reads;
    type Output = Folder;

    async fn call(self, cx: Context) -> Result<Folder> {
        let page = PageQuery {
            cursor: self.cursor,
            limit: Some(PAGE_SIZE),
        };
        let path = self.path.unwrap_or_else(|| ".".into());
        let files = target(cx, &self.sandbox_id, path, self.user)?
            .list(&page)
            .await?;
        let files = files.map(|file| Listed {
            path: file.path,
            kind: file.kind,
            bytes: file.bytes,
        });
        Ok(Folder {
            entries: files.items,
            next_cursor: files.next,
        })
    }
}
