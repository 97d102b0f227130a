//! The formats whose values index a table of levels.
//!
//! Below four bits a file holds runs of four or eight weights as one index into a grid. Those are expanded as they load,
//! since no grid has more than 16 levels. The grids are part of the formats' definition, and come from ggml (MIT) by
//! `scripts/reference/iq_grids.py`: a byte for each weight, which counts the grid's magnitudes from the least.
#![allow(non_camel_case_types)]

use std::array::from_fn;

use half::f16;

use super::{BLOCK, Block, Format, half, nibbles};

/// Levels within this of 0 stay below 128 when they are made unsigned, which a CPU multiplies faster.
const SMALL: i32 = 64;

const fn with_negatives(magnitudes: &[i8]) -> Option<[i8; 16]> {
    let (mut table, mut at) = ([0; 16], 0);
    while at < magnitudes.len() {
        (table[at], table[magnitudes.len() + at]) = (magnitudes[at], -magnitudes[at]);
        at += 1;
    }
    Some(table)
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(from_fn(|byte| bytes[at + byte]))
}

fn short(bytes: &[u8], at: usize) -> usize {
    usize::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]))
}

/// One of the halves of the bytes, the low ones first in each.
fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 2] >> (index % 2 * 4) & 15
}

fn odd(half: impl Into<u32>) -> i8 {
    (2 * half.into() + 1) as i8
}

/// The signs of eight weights from those of the first seven: an even number is negative.
fn with_parity(signs: u32) -> u8 {
    let seven = (signs & 127) as u8;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// Runs of weights, end to end.
struct Grid {
    magnitudes: &'static [u8],
    run_len: usize,
    num_magnitudes: u8,
}

impl Grid {
    /// A block's values in a table [`with_negatives`], from each run's entry and the signs of each eight weights.
    fn values(&self, entry: impl Fn(usize) -> usize, signs: impl Fn(usize) -> u8) -> [u8; BLOCK] {
        from_fn(|at| {
            let magnitude = self.magnitudes[entry(at / self.run_len) * self.run_len + at % self.run_len];
            magnitude + (signs(at / 8) >> (at % 8) & 1) * self.num_magnitudes
        })
    }
}

pub struct MXFP4;

impl Format for MXFP4 {
    const BYTES: usize = 17;
    const BITS: usize = 4;
    const ZERO: i32 = SMALL;
    /// Twice the numbers of E2M1.
    const TABLE: Option<[i8; 16]> = with_negatives(&[0, 1, 2, 3, 4, 6, 8, 12]);

    /// The scale is exact for blocks whose largest weight lies between 1e-6 and 1e5.
    fn read(bytes: &[u8], _: usize) -> Block {
        let scale = f16::from_f32(0.5 * f32::from_bits(u32::from(bytes[0]) << 23));
        Block { scale, values: nibbles(&bytes[1..]), ..Block::default() }
    }
}

pub struct IQ4_NL;

impl Format for IQ4_NL {
    const BYTES: usize = 18;
    const BITS: usize = 4;
    const ZERO: i32 = 128;
    const TABLE: Option<[i8; 16]> =
        Some([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

    fn read(bytes: &[u8], _: usize) -> Block {
        Block { scale: half(bytes, 0), values: nibbles(&bytes[2..]), ..Block::default() }
    }
}

pub struct IQ4_XS;

impl Format for IQ4_XS {
    const BYTES: usize = 136;
    const BITS: usize = 4;
    const ZERO: i32 = 128;
    const TABLE: Option<[i8; 16]> = IQ4_NL::TABLE;
    const STRETCH: usize = 8;

    fn read(bytes: &[u8], index: usize) -> Block {
        let high = (short(bytes, 2) >> (2 * index) & 3) as u8;
        let factor = (high << 4 | nibble(&bytes[4..], index)) as i8 - 32;
        Block {
            scale: half(bytes, 0),
            values: nibbles(&bytes[8 + 16 * index..]),
            factors: [factor, 0],
            ..Block::default()
        }
    }
}

pub struct IQ3_S;

impl Format for IQ3_S {
    const BYTES: usize = 110;
    const BITS: usize = 4;
    const ZERO: i32 = SMALL;
    const TABLE: Option<[i8; 16]> = with_negatives(&[1, 3, 5, 7, 9, 11, 13, 15]);
    const STRETCH: usize = 8;

    fn read(bytes: &[u8], index: usize) -> Block {
        const GRID: Grid =
            Grid { magnitudes: include_bytes!("grids/iq3_s.bin"), run_len: 4, num_magnitudes: 8 };
        let entry = |run: usize| {
            usize::from(bytes[66 + index] >> run & 1) << 8 | usize::from(bytes[2 + 8 * index + run])
        };
        Block {
            scale: half(bytes, 0),
            values: GRID.values(entry, |eighth| bytes[74 + 4 * index + eighth]),
            factors: [odd(nibble(&bytes[106..], index)), 0],
            ..Block::default()
        }
    }
}

pub struct IQ3_XXS;

impl Format for IQ3_XXS {
    const BYTES: usize = 98;
    const BITS: usize = 4;
    const ZERO: i32 = SMALL;
    const TABLE: Option<[i8; 16]> = with_negatives(&[4, 12, 20, 28, 36, 44, 52, 62]);
    const UNIT: f32 = 0.25;
    const STRETCH: usize = 8;

    fn read(bytes: &[u8], index: usize) -> Block {
        const GRID: Grid =
            Grid { magnitudes: include_bytes!("grids/iq3_xxs.bin"), run_len: 4, num_magnitudes: 8 };
        let rest = word(bytes, 66 + 4 * index);
        Block {
            scale: half(bytes, 0),
            values: GRID
                .values(|run| bytes[2 + 8 * index + run].into(), |eighth| with_parity(rest >> (7 * eighth))),
            factors: [odd(rest >> 28), 0],
            ..Block::default()
        }
    }
}

/// What the formats of one and two bits share.
macro_rules! three_bits {
    ($bytes:literal, $magnitudes:expr) => {
        const BYTES: usize = $bytes;
        const BITS: usize = 3;
        const ZERO: i32 = SMALL;
        const TABLE: Option<[i8; 16]> = with_negatives(&$magnitudes);
        const UNIT: f32 = 0.125;
        const STRETCH: usize = 8;
        const GROUPS: usize = 2;
    };
}

const IQ2_MAGNITUDES: [i8; 3] = [8, 25, 43];

const fn iq2_grid(magnitudes: &'static [u8]) -> Grid {
    Grid { magnitudes, run_len: 8, num_magnitudes: 3 }
}

pub struct IQ2_S;

impl Format for IQ2_S {
    three_bits!(82, IQ2_MAGNITUDES);

    fn read(bytes: &[u8], index: usize) -> Block {
        let entry = |run: usize| {
            usize::from(bytes[66 + index] >> (2 * run) & 3) << 8 | usize::from(bytes[2 + 4 * index + run])
        };
        Block {
            scale: half(bytes, 0),
            values: iq2_grid(include_bytes!("grids/iq2_s.bin"))
                .values(entry, |run| bytes[34 + 4 * index + run]),
            factors: from_fn(|group| odd(nibble(&bytes[74..], 2 * index + group))),
            ..Block::default()
        }
    }
}

pub struct IQ2_XS;

impl Format for IQ2_XS {
    three_bits!(74, IQ2_MAGNITUDES);

    fn read(bytes: &[u8], index: usize) -> Block {
        let code = |run: usize| short(bytes, 2 + 8 * index + 2 * run);
        let signs = |run| with_parity(code(run) as u32 >> 9);
        Block {
            scale: half(bytes, 0),
            values: iq2_grid(include_bytes!("grids/iq2_xs.bin")).values(|run| code(run) & 511, signs),
            factors: from_fn(|group| odd(nibble(&bytes[66..], 2 * index + group))),
            ..Block::default()
        }
    }
}

pub struct IQ2_XXS;

impl Format for IQ2_XXS {
    three_bits!(66, IQ2_MAGNITUDES);

    fn read(bytes: &[u8], index: usize) -> Block {
        let (entry, rest) = (|run: usize| bytes[2 + 8 * index + run].into(), word(bytes, 6 + 8 * index));
        Block {
            scale: half(bytes, 0),
            values: iq2_grid(include_bytes!("grids/iq2_xxs.bin"))
                .values(entry, |run| with_parity(rest >> (7 * run))),
            factors: [odd(rest >> 28); 2],
            ..Block::default()
        }
    }
}

/// The grid of one bit holds -1, 0 and 1, and each run is moved by an eighth, up or down.
const IQ1_MOVED_UP: [i8; 3] = [-7, 1, 9];

/// `run` gives each run's entry, and whether it is moved down.
fn iq1_values(run: impl Fn(usize) -> (usize, bool)) -> [u8; BLOCK] {
    const GRID: &[u8] = include_bytes!("grids/iq1_s.bin");
    from_fn(|at| {
        let (entry, is_down) = run(at / 8);
        // Moving a level down gives the negative of its opposite, moved up.
        if is_down { 5 - GRID[8 * entry + at % 8] } else { GRID[8 * entry + at % 8] }
    })
}

pub struct IQ1_M;

impl Format for IQ1_M {
    three_bits!(56, IQ1_MOVED_UP);

    fn read(bytes: &[u8], index: usize) -> Block {
        let scales = |at: usize| short(bytes, 48 + 2 * at) as u16;
        let run = |run: usize| {
            let high = nibble(&bytes[32..], 4 * index + run);
            (usize::from(high & 7) << 8 | usize::from(bytes[4 * index + run]), high & 8 != 0)
        };
        Block {
            scale: f16::from_bits((0..4).map(|at| scales(at) >> 12 << (4 * at)).sum()),
            values: iq1_values(run),
            factors: from_fn(|group| odd(scales(index / 2) >> (index % 2 * 6 + group * 3) & 7)),
            ..Block::default()
        }
    }
}

pub struct IQ1_S;

impl Format for IQ1_S {
    three_bits!(50, IQ1_MOVED_UP);

    fn read(bytes: &[u8], index: usize) -> Block {
        let high = short(bytes, 34 + 2 * index);
        let run = |run: usize| {
            ((high >> (3 * run) & 7) << 8 | usize::from(bytes[2 + 4 * index + run]), high >> 15 != 0)
        };
        Block {
            scale: half(bytes, 0),
            values: iq1_values(run),
            factors: [odd(high as u32 >> 12 & 7); 2],
            ..Block::default()
        }
    }
}
