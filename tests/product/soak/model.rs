//! What a sandbox may hold, given what was acknowledged and whether its VM may have died.
//!
//! Its content is one number, the target of a link, which no crash can tear.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicUsize, Ordering},
};

pub type Numbers = BTreeSet<u32>;

/// Odd while VMs are dying.
#[derive(Debug, Default)]
pub struct Deaths(AtomicUsize);

impl Deaths {
    pub async fn during(&self, dying: impl Future<Output = ()>) {
        self.0.fetch_add(1, Ordering::SeqCst);
        dying.await;
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

#[derive(Debug)]
pub struct Content<'a> {
    /// More than one after a call that got no answer, or a death.
    now: Numbers,
    /// What the death of its VM may bring back.
    saved: Numbers,
    deaths: &'a Deaths,
    deaths_seen: usize,
}

impl<'a> Content<'a> {
    pub fn new(numbers: Numbers, deaths: &'a Deaths) -> Self {
        Self {
            saved: numbers.clone(),
            now: numbers,
            deaths,
            deaths_seen: deaths.count(),
        }
    }

    pub fn possible(&mut self) -> Numbers {
        let count = self.deaths.count();
        if count != std::mem::replace(&mut self.deaths_seen, count) || count % 2 == 1 {
            self.now.extend(&self.saved);
        }
        self.now.clone()
    }

    /// `found` is what the command saw before it wrote `number`, if it was acknowledged. Returns
    /// whether only one number could have been right.
    pub fn exchanged(&mut self, found: Option<u32>, number: u32) -> bool {
        let seen_before = self.deaths_seen;
        let possible = self.possible();
        // A death may have come after the write, too.
        self.deaths_seen = seen_before;
        if let Some(found) = found {
            assert!(possible.contains(&found), "found {found} in {self:?}");
            self.now.clear();
        }
        self.now.insert(number);
        self.saved.insert(number);
        possible.len() == 1
    }

    /// A snapshot or a suspend was acknowledged.
    pub fn save(&mut self) -> Numbers {
        self.saved = self.possible();
        self.saved.clone()
    }

    pub fn roll_back(&mut self, to: &Numbers, is_acknowledged: bool) {
        if is_acknowledged {
            (self.now, self.saved) = Default::default();
        }
        self.now.extend(to);
        self.saved.extend(to);
    }
}
