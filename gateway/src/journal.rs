//! Calls that pass under a permit, on their way to the audit log.
//!
//! Each is written to its permit's page before it is sent. A page is a file, so that it outlives
//! the gateway and the node, and it is removed once the server has committed it.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use bulkhead_connector::journal::Writer;
use bulkhead_protocol::{gateway::Call, random_bytes};
use tokio::time::sleep;

use crate::{lock, relay::Relay};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// Past either of these, the server is asked about every call.
const MAX_PAGE_BYTES: usize = 512 * 1024;
const MAX_WAITING_PAGES: usize = 1024;
const REPORT_BYTES: usize = 2 * 1024 * 1024;

pub struct Journal {
    dir: PathBuf,
    finished: Mutex<VecDeque<PathBuf>>,
}

impl Journal {
    /// With the pages that an earlier gateway left.
    pub fn open(dir: PathBuf) -> Self {
        let left = fs::read_dir(&dir)
            .inspect_err(|error| tracing::error!(%error, "cannot read the journal"));
        let left = left.into_iter().flatten().flatten().map(|page| page.path());
        let finished = Mutex::new(left.collect());
        Self { dir, finished }
    }

    pub fn page(self: &Arc<Self>, writer: Writer) -> Page {
        let name = format!("{:032x}", u128::from_be_bytes(random_bytes()));
        let is_behind = lock(&self.finished).len() >= MAX_WAITING_PAGES;
        Page {
            journal: self.clone(),
            path: self.dir.join(name),
            file: None,
            room: if is_behind { 0 } else { MAX_PAGE_BYTES },
            writer,
        }
    }

    pub async fn keep_reporting(&self, relay: &Relay) {
        loop {
            sleep(REPORT_INTERVAL).await;
            while self.report_some(relay).await {}
        }
    }

    /// Whether more are overdue. What would hold up all later pages is left for the next start.
    async fn report_some(&self, relay: &Relay) -> bool {
        let waiting = lock(&self.finished).clone();
        let (mut taken, mut bytes, mut paths, mut texts) = (0, 0, Vec::new(), Vec::new());
        while let Some(path) = waiting.get(taken).filter(|_| bytes < REPORT_BYTES) {
            taken += 1;
            match tokio::fs::read(path).await {
                Ok(text) => {
                    bytes += text.len();
                    paths.push(path);
                    texts.push(String::from_utf8_lossy(&text).into_owned());
                }
                Err(error) => tracing::error!(%error, "cannot read a page of the journal"),
            }
        }
        if !texts.is_empty() {
            match relay.ask("/journal", &texts).await {
                Ok(()) => remove(&paths).await,
                Err(error) if error.is_final() => {
                    tracing::error!(%error, "the server refused pages of the journal");
                }
                Err(_) => return false,
            }
        }
        lock(&self.finished).drain(..taken);
        taken < waiting.len()
    }
}

async fn remove(paths: &[&PathBuf]) {
    for path in paths {
        if let Err(error) = tokio::fs::remove_file(path).await {
            tracing::error!(%error, "cannot remove a page of the journal");
        }
    }
}

/// It is reported once it is dropped.
pub struct Page {
    journal: Arc<Journal>,
    path: PathBuf,
    file: Option<File>,
    room: usize,
    writer: Writer,
}

impl Page {
    /// `None` if the call is not on the page, which then takes no other.
    pub fn note(&mut self, tool: &str, call: &Call) -> Option<()> {
        let room = std::mem::take(&mut self.room);
        let lines = self.writer.note(tool, call)?;
        let rest = room.checked_sub(lines.len())?;
        self.append(&lines)
            .inspect_err(|error| tracing::warn!(%error, "cannot write the journal"))
            .ok()?;
        self.room = rest;
        Some(())
    }

    /// The page cache takes it in less time than a trip to another thread would.
    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        match &mut self.file {
            Some(file) => file,
            none => none.insert(File::create_new(&self.path)?),
        }
        .write_all(lines)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        if self.file.is_some() {
            lock(&self.journal.finished).push_back(self.path.clone());
        }
    }
}
