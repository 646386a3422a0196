//! Which inherited chunks a snapshot rewrites, so that a restore does not slow down with age.
//!
//! A restore reads whole chunks, dead pages included. Each snapshot therefore rewrites the live
//! pages of the emptiest chunks, within a budget that follows the size of its own changes.

/// Fetching a chunk costs at least as much as this many pages, so tiny chunks get merged too.
const MIN_COST_PAGES: u64 = 16;
/// A snapshot may rewrite one page for this many that it stores...
const PAGES_PER_REWRITE: u64 = 8;
/// ...and always this many.
const MIN_BUDGET_PAGES: u64 = 64;
/// Whatever the budget, a restore reads no more than this many times the live pages. Holding
/// that line takes at most one rewritten page for five stored, and one chunk's worth.
const MAX_AMPLIFICATION: u64 = 6;

#[derive(Debug, Clone, Copy)]
pub struct Occupancy {
    pub pages: u32,
    pub live: u32,
}

impl Occupancy {
    fn cost(self) -> u64 {
        u64::from(self.pages).max(MIN_COST_PAGES)
    }

    pub fn is_mostly_dead(self) -> bool {
        2 * u64::from(self.live) < self.cost()
    }
}

/// For each inherited chunk, whether to rewrite it in a snapshot that has `stored` new pages.
pub fn choose(chunks: &[Occupancy], stored: u64) -> Vec<bool> {
    let live = |index: usize| u64::from(chunks[index].live);
    let cost = |index: usize| chunks[index].cost();
    let mut emptiest_first: Vec<_> = (0..chunks.len()).filter(|&index| live(index) > 0).collect();
    emptiest_first.sort_by(|&a, &b| (live(a) * cost(b)).cmp(&(live(b) * cost(a))));

    let all_live = stored + emptiest_first.iter().copied().map(live).sum::<u64>();
    let allowed = MAX_AMPLIFICATION * all_live + MIN_COST_PAGES;
    let mut restore_cost = stored + emptiest_first.iter().copied().map(cost).sum::<u64>();
    let mut budget = match stored {
        0 => 0,
        _ => (stored / PAGES_PER_REWRITE).max(MIN_BUDGET_PAGES),
    };

    let mut chosen = vec![false; chunks.len()];
    for index in emptiest_first {
        if chunks[index].is_mostly_dead() && (live(index) <= budget || restore_cost > allowed) {
            chosen[index] = true;
            budget = budget.saturating_sub(live(index));
            restore_cost -= cost(index) - live(index);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(chunks: &[Occupancy], stored: u64) -> u32 {
        let chosen = choose(chunks, stored);
        let chosen = chunks.iter().zip(chosen).filter(|(_, chosen)| *chosen);
        chosen.map(|(chunk, _)| chunk.live).sum()
    }

    fn full_chunks(count: usize, live: u32) -> Vec<Occupancy> {
        vec![Occupancy { pages: 256, live }; count]
    }

    #[test]
    fn leaves_chunks_that_are_mostly_live() {
        assert_eq!(rewritten(&full_chunks(100, 128), 100_000), 0);
    }

    #[test]
    fn rewriting_follows_the_size_of_the_change() {
        let chunks = full_chunks(10_000, 64);
        assert_eq!(rewritten(&chunks, 0), 0);
        assert_eq!(rewritten(&chunks, 300), 64);
        assert_eq!(rewritten(&chunks, 16_384), 2048);
    }

    #[test]
    fn goes_past_the_budget_only_to_bound_a_restore() {
        let pages = rewritten(&full_chunks(1000, 4), 0);
        let restore_cost = (1000 - pages / 4) * 256 + pages;
        assert!((23_000..=24_016).contains(&restore_cost), "{restore_cost}");
    }
}
