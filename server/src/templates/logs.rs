//! A build's log, sealed in batches. Lines are numbered from zero.

use std::{collections::VecDeque, sync::Mutex, time::Duration};

use bulkhead_protocol::{BuildId, TenantId};
use futures::{Stream, stream};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use tokio::time::sleep;
use utoipa::ToSchema;

use super::{Build, builds};
use crate::{Actor, App, Error, Result, app::locked, audit::Chain, keys};

const MAX_LINES: u32 = 100_000;
const MAX_BYTES: usize = 16 << 20;
/// A longer line is split.
const MAX_LINE_BYTES: usize = 4096;
/// Of a log that is over its limit, the end is kept too: it says why a step failed.
const LAST_LINES: usize = 200;
pub const MAX_READ: u32 = 1000;
const BATCHES_PER_READ: i64 = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LogLine {
    #[serde(with = "time::serde::rfc3339")]
    pub at: OffsetDateTime,
    /// `base`, a step's number from 1, or `start`.
    pub step: String,
    pub text: String,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = BuildLogs)]
pub struct Logs {
    pub items: Vec<LogLine>,
    /// The `offset` to go on from.
    pub next_offset: u32,
    /// The build is over, and no line follows these.
    pub done: bool,
}

#[derive(Debug)]
pub(crate) enum Followed {
    Lines(Logs),
    End(Build),
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "version")]
enum Batch {
    #[serde(rename = "1")]
    First { lines: Vec<LogLine> },
}

pub async fn read(
    app: &App,
    actor: &Actor,
    owner: Chain,
    template: &str,
    id: BuildId,
    offset: u32,
    limit: u32,
) -> Result<Logs> {
    super::may_see(actor, owner)?;
    // Before the lines, since a build is over only once they are all stored.
    let (template, build) = builds::find(app, owner, template, id).await?;
    let key = keys::secrets(app, template.tenant_id).await?;
    let limit = limit.clamp(1, MAX_READ);
    let mut tx = app.db.tenant(template.tenant_id).await?;
    let batches: Vec<(i32, i32, Vec<u8>)> = sqlx::query_as(
        "SELECT first, (SELECT max(next) FROM build_logs WHERE build_id = $1), sealed FROM build_logs
         WHERE build_id = $1 AND next > $2 AND first < $2 + $3 ORDER BY first LIMIT $4",
    )
    .bind(id)
    .bind(i64::from(offset))
    .bind(i64::from(limit))
    .bind(BATCHES_PER_READ)
    .fetch_all(&mut *tx)
    .await?;
    let (mut items, mut next_offset, mut end) = (Vec::new(), offset, 0);
    for (first, last, sealed) in batches {
        let json = key.open(&context(id, first), &sealed)?;
        let Batch::First { lines } = serde_json::from_slice(&json).map_err(Error::internal)?;
        for (number, line) in (first.unsigned_abs()..).zip(lines) {
            if number >= offset && number - offset < limit {
                items.push(line);
                next_offset = number + 1;
            }
        }
        end = last.unsigned_abs();
    }
    Ok(Logs {
        items,
        next_offset,
        done: build.status.is_over() && next_offset >= end,
    })
}

/// Every line from `offset` on as it comes, and then the build.
pub(crate) fn follow(
    app: App,
    actor: Actor,
    owner: Chain,
    template: String,
    id: BuildId,
    offset: u32,
) -> impl Stream<Item = Result<Followed>> + Send + 'static {
    let stopping = app.shutdown.clone().cancelled_owned();
    let followed = stream::try_unfold(Some(offset), move |offset| {
        let (app, actor, template) = (app.clone(), actor.clone(), template.clone());
        async move {
            let Some(offset) = offset else {
                return Ok(None);
            };
            loop {
                let logs = read(&app, &actor, owner, &template, id, offset, MAX_READ).await?;
                if !logs.items.is_empty() {
                    let next = logs.next_offset;
                    return Ok(Some((Followed::Lines(logs), Some(next))));
                }
                if logs.done {
                    let build = builds::get(&app, &actor, owner, &template, id).await?;
                    return Ok(Some((Followed::End(build), None)));
                }
                sleep(POLL_INTERVAL).await;
            }
        }
    });
    futures::StreamExt::take_until(followed, stopping)
}

pub(super) fn context(build: impl std::fmt::Display, first: i32) -> String {
    format!("build/{build}/log/{first}")
}

/// The writing end.
#[derive(Debug)]
pub(super) struct Log {
    tenant: TenantId,
    build: BuildId,
    state: Mutex<Unsaved>,
}

#[derive(Debug, Default)]
struct Unsaved {
    step: String,
    /// The number of the first of `lines`.
    first: i32,
    lines: Vec<LogLine>,
    /// Output that has no end of line yet.
    partial: Vec<u8>,
    total_lines: u32,
    total_bytes: usize,
    /// The latest of the lines that are over the limit.
    overflow: VecDeque<LogLine>,
}

impl Log {
    pub fn new(tenant: TenantId, build: BuildId) -> Self {
        let state = Mutex::default();
        Self {
            tenant,
            build,
            state,
        }
    }

    pub fn enter(&self, step: impl ToString) {
        let mut state = locked(&self.state);
        state.end_line();
        state.step = step.to_string();
    }

    pub fn step(&self) -> String {
        locked(&self.state).step.clone()
    }

    pub fn say(&self, text: &str) {
        let mut state = locked(&self.state);
        state.end_line();
        state.write(text.as_bytes());
        state.end_line();
    }

    pub fn output(&self, bytes: &[u8]) {
        locked(&self.state).write(bytes);
    }

    /// Nothing is written after this.
    pub fn close(&self) {
        let mut state = locked(&self.state);
        state.end_line();
        let last = std::mem::take(&mut state.overflow);
        state.lines.extend(last);
    }

    /// What a failure leaves unsaved goes with the next call. Calls must not overlap.
    pub async fn save(&self, app: &App) -> Result<()> {
        let (first, lines) = {
            let state = locked(&self.state);
            (state.first, state.lines.clone())
        };
        let count = lines.len();
        if count == 0 {
            return Ok(());
        }
        let next = first + i32::try_from(count).map_err(Error::internal)?;
        let json = serde_json::to_vec(&Batch::First { lines }).map_err(Error::internal)?;
        let key = keys::secrets(app, self.tenant).await?;
        sqlx::query(
            "INSERT INTO build_logs (tenant_id, build_id, first, next, sealed)
             SELECT tenant_id, id, $2, $3, $4 FROM builds WHERE id = $1
             ON CONFLICT (tenant_id, build_id, first) DO UPDATE SET next = $3, sealed = $4",
        )
        .bind(self.build)
        .bind(first)
        .bind(next)
        .bind(key.seal(&context(self.build, first), &json)?)
        .execute(&mut *app.db.connection().await?)
        .await?;
        let mut state = locked(&self.state);
        state.lines.drain(..count);
        state.first = next;
        Ok(())
    }
}

impl Unsaved {
    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            // Not within a character, unless the bytes are no text anyway.
            let slack = if byte & 0xc0 == 0x80 { 3 } else { 0 };
            let is_break = matches!(byte, b'\n' | b'\r');
            if is_break || self.partial.len() >= MAX_LINE_BYTES + slack {
                self.end_line();
            }
            if !is_break {
                self.partial.push(byte);
            }
        }
    }

    fn end_line(&mut self) {
        if self.partial.is_empty() {
            return;
        }
        let line = |text: &str| LogLine {
            at: OffsetDateTime::now_utc(),
            step: self.step.clone(),
            text: text.to_owned(),
        };
        let next = line(&String::from_utf8_lossy(&self.partial));
        if self.total_lines < MAX_LINES && self.total_bytes < MAX_BYTES {
            self.total_lines += 1;
            self.total_bytes += next.text.len();
            self.lines.push(next);
        } else {
            if self.overflow.is_empty() {
                let notice = "The log is full. Its last lines follow when the build is over.";
                self.lines.push(line(notice));
            }
            if self.overflow.len() == LAST_LINES {
                self.overflow.pop_front();
            }
            self.overflow.push_back(next);
        }
        self.partial.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(pieces: &[&[u8]]) -> Vec<String> {
        let log = Log::new(TenantId::random(), BuildId::random());
        pieces.iter().for_each(|piece| log.output(piece));
        log.close();
        let state = locked(&log.state);
        state.lines.iter().map(|line| line.text.clone()).collect()
    }

    #[test]
    fn lines_are_joined_across_pieces_and_split_between_characters() {
        assert_eq!(
            lines_of(&[b"a\r\n\xc3", b"\xa9\n1%\r2%"]),
            ["a", "é", "1%", "2%"]
        );
        let long = format!("x{}", "é".repeat(5000));
        let lines = lines_of(&[long.as_bytes()]);
        assert_eq!((lines.len(), lines.concat()), (3, long));
    }

    #[test]
    fn a_flood_keeps_its_beginning_and_its_end() {
        let lines = lines_of(&[b"first\n", &b"y\n".repeat(150_000), b"last"]);
        assert_eq!(lines.len(), MAX_LINES as usize + 1 + LAST_LINES);
        assert_eq!([&lines[0], lines.last().unwrap()], ["first", "last"]);
    }
}
