//! Sampling. A task is one row. Every id gets Gumbel noise of its own, and the kept id with the highest score wins.
//!
//! Top-p over a whole row needs no sort: if the winner turns out to lie past the cut, so does everything ranked after
//! it, and the race is run again among the ids ranked before it.

use super::{
    Cpu, VALUES_PER_TASK,
    simd::*,
    top_k::{Buffers, Key, Piece, Row, Selection, select},
};
use crate::ops::{
    limits::TOP_K,
    plans::{SamplePlan, Setting},
};

/// The noise of one (seed, position). `noise.cuh` computes the same.
#[derive(Clone, Copy)]
struct Noise(u64);

impl Noise {
    /// Gumbel noise stays below this: −ln 2⁻³³.
    const MOST: f32 = 23.0;

    fn new(seed: u64, position: i32) -> Self {
        let mix = |mut x: u64| {
            x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ x >> 31
        };
        Self(mix(mix(seed).wrapping_add(0x9e37_79b9_7f4a_7c15u64.wrapping_mul(u64::from(position as u32) + 1))))
    }

    #[inline(always)]
    fn bits(self, id: usize) -> u32 {
        let mix = |mut x: u32| {
            x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
            x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
            x ^ x >> 16
        };
        mix(mix(id as u32 ^ self.0 as u32).wrapping_add((self.0 >> 32) as u32))
    }

    /// Small uniforms win, which is where f32 is finest.
    fn gumbel(bits: u32) -> f32 {
        let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON);
        -(-(-uniform).ln_1p()).ln()
    }
}

#[derive(Clone, Copy)]
struct Race {
    noise: Noise,
    /// The least scaled logit that min-p keeps.
    floor: f32,
    score: f32,
    winner: Key,
}

impl Race {
    #[inline(always)]
    fn enter(&mut self, key: Key, scaled: f32) {
        let bits = self.noise.bits(key.id());
        // The leading zeros bound the noise, which spares nearly every id its two logarithms.
        let bound = (bits.leading_zeros() + 1) as f32 * std::f32::consts::LN_2;
        if scaled >= self.floor && scaled + bound >= self.score {
            let score = scaled + Noise::gumbel(bits);
            if score > self.score {
                (self.score, self.winner) = (score, key);
            }
        }
    }

    /// The winner among the ids ranked before `limit`, and the weight of those ids.
    #[inline(always)]
    fn before<S: Isa>(mut self, simd: S, row: &Row, max: f32, limit: Key, piece: &mut Piece) -> (Key, f32) {
        let mut mass = 0f64;
        row.for_each_piece(
            simd,
            piece,
            #[inline(always)]
            |first, logits| {
                let mut weights = simd.splat(0.0);
                for (index, lanes) in logits.chunks_exact(S::LANES).enumerate() {
                    let (id, x) = (first + index * S::LANES, simd.load(lanes));
                    let earlier = simd.lane_numbers().simd_lt((limit.id() as i64 - id as i64) as f32);
                    let kept = !x.simd_le(limit.logit()) | (x.simd_eq(limit.logit()) & earlier);
                    let scaled = (x - max) * row.inverse_temperature;
                    weights += kept.select(exp(simd, scaled), simd.splat(0.0));
                    let mut entering = (kept & scaled.simd_ge(self.floor.max(self.score - Noise::MOST))).to_bitmask();
                    while entering != 0 {
                        let lane = entering.trailing_zeros() as usize;
                        entering &= entering - 1;
                        self.enter(Key::new(lanes[lane], id + lane), scaled[lane]);
                    }
                }
                mass += f64::from(weights.reduce_sum());
            },
        );
        (self.winner, mass as f32)
    }
}

impl<T: Copy> Setting<T> {
    /// # Safety
    /// The setting must be validated, and have that row.
    unsafe fn of(&self, row: usize) -> T {
        // SAFETY: as the caller promises.
        self.each.map_or(self.all, |each| unsafe { each.get([row]) })
    }
}

#[inline(always)]
unsafe fn draw<S: Isa>(simd: S, plan: &SamplePlan, index: usize, buffers: &mut Buffers) -> Key {
    let columns = plan.logits.shape()[1];
    // SAFETY: the plan is validated, and has this row.
    let (temperature, top_k, top_p, min_p, noise) = unsafe {
        let noise = Noise::new(plan.seeds.get([index]), plan.positions.get([index]));
        (plan.temperature.of(index), plan.top_k.of(index) as usize, plan.top_p.of(index), plan.min_p.of(index), noise)
    };
    let (greedy, cut) = (!(temperature.is_normal() && temperature > 0.0), (1..columns).contains(&top_k));
    // SAFETY: as above.
    let row = unsafe { Row::new(plan.logits.values([index]), columns, if greedy { 1.0 } else { temperature }) };
    let Selection { keys, max, sum } = select(simd, &row, if cut && !greedy { top_k.min(TOP_K) } else { 1 }, buffers);
    if greedy || sum.is_nan() || sum == 0.0 {
        return keys[0];
    }
    let (top_p, floor) =
        (if top_p < 1.0 { top_p } else { f32::INFINITY }, if min_p > 0.0 { min_p.min(1.0).ln() } else { f32::MIN });
    let mut race = Race { noise, floor, score: f32::NEG_INFINITY, winner: keys[0] };
    if cut {
        let weight = |key: &Key| row.weight(key.logit(), max);
        let (enough, mut mass) = (top_p * keys.iter().map(weight).sum::<f32>(), 0.0);
        for key in keys {
            race.enter(*key, (key.logit() - max) * row.inverse_temperature);
            mass += weight(key);
            if mass >= enough {
                break;
            }
        }
        return race.winner;
    }
    let (best, piece) = (keys[0], &mut buffers.piece);
    let mut winner = race.before(simd, &row, max, Key::NONE, piece).0;
    while top_p < 1.0 && winner != best {
        let (next, mass) = race.before(simd, &row, max, winner, piece);
        if mass < top_p * sum {
            break;
        }
        winner = next;
    }
    winner
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &SamplePlan) {
    cpu.pool.for_ranges(plan.logits.shape()[0], VALUES_PER_TASK / plan.logits.shape()[1], &|_, rows| {
        let buffers = &mut { Buffers::EMPTY };
        vectorize!(cpu.level, simd => for row in rows {
            // SAFETY: the plan is validated, and each row is dealt once.
            unsafe { plan.out.set([row], draw(simd, plan, row, buffers).id() as i32) };
        });
    });
}
