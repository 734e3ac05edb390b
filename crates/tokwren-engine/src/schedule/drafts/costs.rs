//! What steps have been seen to cost, and from that, how many drafts the next one should check.
//!
//! A step without drafts gives a token for each row. Each draft adds its chance of being accepted, and lengthens the
//! step. The choice is the one with the most tokens for its time.

use std::{collections::HashMap, time::Duration};

/// Drafting must promise this much, since the chances are only guesses.
const LEAST_GAIN: f32 = 1.05;
/// After this many steps with drafts one has none, so that the time of a plain step stays known.
const MOST_STEPS_UNCHECKED: usize = 64;
/// A noisy time is too long, never too short. So an estimate falls at once, but rises by at most this at a time.
const MOST_RISE: f32 = 1.05;
/// The price of a first draft that has not been timed, in a batch that leaves the device idle and in one that fills it.
const IDLE_PRICE: f32 = 0.1;
const FULL_PRICE: f32 = 1.0;
/// How far one timing moves a price.
const WEIGHT: f32 = 0.3;
/// A timing of the drafter counts as at most this times its estimate, since a first one includes compiling.
const MOST_DRAFTER_RISE: f32 = 1.3;
/// Prices sink by this at each step, so that a count which once looked dear is tried again.
const SINKING: f32 = 0.9995;
/// Up to here each count of drafts has its own price, as kernels change over at small counts.
const EXACT_COUNTS: usize = 16;

/// Steps that are taken to cost alike.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    rows: usize,
    drafts: usize,
}

impl Class {
    fn of(rows: usize, drafts: usize) -> Self {
        let drafts = if drafts <= EXACT_COUNTS { drafts } else { drafts.next_power_of_two() };
        Self { rows: rows.next_power_of_two(), drafts }
    }
}

pub(crate) struct Costs {
    /// The seconds of a step without drafts, by its rows.
    plain: HashMap<usize, f32>,
    /// What a draft adds to a step, as a share of what a row of a plain step costs.
    prices: HashMap<Class, f32>,
    /// What a step of the model that drafts costs, as a share of a plain step. Zero if there is none.
    drafter: f32,
    /// About how many tokens a step can have before arithmetic, and not reading, bounds it.
    free_tokens: usize,
    steps_unchecked: usize,
}

impl Costs {
    pub fn new(free_tokens: usize, drafter: f32) -> Self {
        Self { plain: HashMap::new(), prices: HashMap::new(), drafter, free_tokens, steps_unchecked: 0 }
    }

    /// Learns from a step in which every row was decoding.
    pub fn observe(&mut self, rows: usize, drafts: usize, time: Duration) {
        let seconds = time.as_secs_f32();
        for price in self.prices.values_mut() {
            *price *= SINKING;
        }
        self.drafter *= SINKING;
        if drafts == 0 {
            let plain = self.plain.entry(rows).or_insert(seconds);
            *plain = seconds.min(*plain * MOST_RISE);
            self.steps_unchecked = 0;
        } else if let Some(plain) = self.plain.get(&rows) {
            let seen = ((seconds / plain - 1.0) * rows as f32 / drafts as f32).clamp(0.0, 2.0 * FULL_PRICE);
            let price = self.prices.entry(Class::of(rows, drafts)).or_insert(seen);
            *price += WEIGHT * (seen - *price);
            self.steps_unchecked += 1;
        }
    }

    /// Learns from one step of the model that drafts, for a batch of so many rows.
    pub fn observe_drafter(&mut self, rows: usize, time: Duration) {
        if let Some(plain) = self.plain.get(&rows) {
            let seen = (time.as_secs_f32() / plain).min(MOST_DRAFTER_RISE * self.drafter);
            self.drafter += WEIGHT * (seen - self.drafter);
        }
    }

    fn price(&self, rows: usize, drafts: usize) -> f32 {
        let fullness = (rows + drafts) as f32 / self.free_tokens as f32;
        let guess = (fullness * fullness).clamp(IDLE_PRICE, FULL_PRICE);
        self.prices.get(&Class::of(rows, drafts)).copied().unwrap_or(guess)
    }

    /// How many drafts each row should have, given the chance of each that it could have, and at most `most` in all.
    pub fn choose(&self, chances: &[Vec<f32>], most: usize) -> Vec<usize> {
        let rows = chances.len();
        let mut counts = vec![0; rows];
        if !self.plain.contains_key(&rows) || self.steps_unchecked >= MOST_STEPS_UNCHECKED {
            return counts;
        }
        let candidates = likeliest_first(chances);
        let mut tokens = rows as f32;
        let mut depth = 0;
        let mut best_gain = LEAST_GAIN;
        let mut best_drafts = 0;
        for (drafts, candidate) in (1..=most).zip(&candidates) {
            tokens += candidate.chance;
            depth = depth.max(candidate.depth);
            let time = rows as f32 * (1.0 + self.drafter * depth as f32) + self.price(rows, drafts) * drafts as f32;
            if tokens / time > best_gain {
                best_gain = tokens / time;
                best_drafts = drafts;
            }
        }
        for candidate in &candidates[..best_drafts] {
            counts[candidate.row] += 1;
        }
        counts
    }
}

struct Candidate {
    row: usize,
    /// Its place among the row's drafts, from one.
    depth: usize,
    chance: f32,
}

/// A row's chances never rise, so its drafts stay in order.
fn likeliest_first(chances: &[Vec<f32>]) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for (row, chances) in chances.iter().enumerate() {
        candidates.extend((1..).zip(chances).map(|(depth, &chance)| Candidate { row, depth, chance }));
    }
    candidates.sort_by(|a, b| b.chance.total_cmp(&a.chance));
    candidates
}

#[cfg(test)]
mod tests {
    use super::{super::tally::outright, *};

    /// The drafts of each of 300 steps on a device whose time for so many tokens is `seconds`.
    fn drafts_chosen(mut costs: Costs, rows: usize, chance: f32, seconds: fn(f32) -> f32) -> Vec<usize> {
        let chances = vec![outright(std::iter::repeat_n(chance, 8)); rows];
        let mut chosen = Vec::new();
        for _ in 0..300 {
            let drafts = costs.choose(&chances, 256).iter().sum();
            costs.observe(rows, drafts, Duration::from_secs_f32(seconds((rows + drafts) as f32)));
            chosen.push(drafts);
        }
        chosen
    }

    fn usual(chosen: &[usize]) -> usize {
        let mut sorted = chosen.to_vec();
        sorted.sort_unstable();
        sorted[sorted.len() / 2]
    }

    #[test]
    fn it_drafts_up_to_where_steps_grow_dear() {
        let free_up_to_five = |tokens: f32| tokens.max(5.0);
        assert_eq!(usual(&drafts_chosen(Costs::new(16, 0.0), 1, 0.9, free_up_to_five)), 4);
    }

    #[test]
    fn it_stops_drafting_if_each_token_costs_in_full() {
        let chosen = drafts_chosen(Costs::new(256, 0.0), 64, 0.8, |tokens| tokens);
        let wasted: usize = chosen.iter().sum();
        assert!(wasted < 64 * chosen.len() / 20, "{chosen:?}");
    }

    #[test]
    fn poor_guesses_and_a_slow_drafter_are_not_used() {
        let slowly_rising = |tokens: f32| 1.0 + 0.2 * tokens;
        assert_eq!(usual(&drafts_chosen(Costs::new(16, 0.0), 1, 0.1, slowly_rising)), 0);
        assert_eq!(usual(&drafts_chosen(Costs::new(16, 0.6), 1, 0.7, slowly_rising)), 0);
        assert!(usual(&drafts_chosen(Costs::new(16, 0.1), 1, 0.7, slowly_rising)) > 1);
    }
}
