//! The formats whose values are evenly spaced.

use std::array::from_fn;

use super::{BLOCK, Block, Format, half, nibbles};

/// `width` bits from bit `shift` of each of 32 bytes, moved to bit `to`.
fn plane(bytes: &[u8], shift: usize, width: usize, to: usize) -> [u8; BLOCK] {
    let bytes = &bytes[..BLOCK];
    from_fn(|at| (bytes[at] >> shift & ((1 << width) - 1)) << to)
}

fn join(low: [u8; BLOCK], high: [u8; BLOCK]) -> [u8; BLOCK] {
    from_fn(|at| low[at] | high[at])
}

fn fifth_bits(bytes: &[u8]) -> [u8; BLOCK] {
    let bytes = &bytes[..4];
    from_fn(|at| (bytes[at / 8] >> (at % 8) & 1) << 4)
}

pub struct Q8_0;

impl Format for Q8_0 {
    const BYTES: usize = 34;
    const BITS: usize = 8;
    const ZERO: i32 = 128;

    fn read(bytes: &[u8], _: usize) -> Block {
        let values = &bytes[2..][..BLOCK];
        Block { scale: half(bytes, 0), values: from_fn(|at| values[at] ^ 128), ..Block::default() }
    }
}

pub struct Q4_0;

impl Format for Q4_0 {
    const BYTES: usize = 18;
    const BITS: usize = 4;
    const ZERO: i32 = 8;

    fn read(bytes: &[u8], _: usize) -> Block {
        Block { scale: half(bytes, 0), values: nibbles(&bytes[2..]), ..Block::default() }
    }
}

pub struct Q4_1;

impl Format for Q4_1 {
    const BYTES: usize = 20;
    const BITS: usize = 4;
    const ZERO: i32 = 0;
    const HAS_SHIFT: bool = true;

    fn read(bytes: &[u8], _: usize) -> Block {
        Block {
            scale: half(bytes, 0),
            shift: half(bytes, 2),
            values: nibbles(&bytes[4..]),
            ..Block::default()
        }
    }
}

pub struct Q5_0;

impl Format for Q5_0 {
    const BYTES: usize = 22;
    const BITS: usize = 5;
    const ZERO: i32 = 16;

    fn read(bytes: &[u8], _: usize) -> Block {
        let values = join(nibbles(&bytes[6..]), fifth_bits(&bytes[2..]));
        Block { scale: half(bytes, 0), values, ..Block::default() }
    }
}

pub struct Q5_1;

impl Format for Q5_1 {
    const BYTES: usize = 24;
    const BITS: usize = 5;
    const ZERO: i32 = 0;
    const HAS_SHIFT: bool = true;

    fn read(bytes: &[u8], _: usize) -> Block {
        let values = join(nibbles(&bytes[8..]), fifth_bits(&bytes[4..]));
        Block { scale: half(bytes, 0), shift: half(bytes, 2), values, ..Block::default() }
    }
}

/// Block `index` of 256 values of two bits.
fn crumbs(bytes: &[u8], index: usize, to: usize) -> [u8; BLOCK] {
    plane(&bytes[index / 4 * BLOCK..], index % 4 * 2, 2, to)
}

pub struct Q2K;

impl Format for Q2K {
    const BYTES: usize = 84;
    const BITS: usize = 2;
    const ZERO: i32 = 0;
    const STRETCH: usize = 8;
    const GROUPS: usize = 2;
    const HAS_SHIFT: bool = true;

    fn read(bytes: &[u8], index: usize) -> Block {
        Block {
            values: crumbs(&bytes[16..], index, 0),
            scale: half(bytes, 80),
            shift: -half(bytes, 82),
            factors: from_fn(|group| (bytes[2 * index + group] & 15) as i8),
            shift_factors: from_fn(|group| (bytes[2 * index + group] >> 4) as i8),
        }
    }
}

pub struct Q3K;

impl Format for Q3K {
    const BYTES: usize = 110;
    const BITS: usize = 3;
    const ZERO: i32 = 4;
    const STRETCH: usize = 8;
    const GROUPS: usize = 2;

    fn read(bytes: &[u8], index: usize) -> Block {
        let factor = |at: usize| {
            let (low, high) =
                (bytes[96 + at % 8] >> (at / 8 * 4) & 15, bytes[104 + at % 4] >> (at / 4 * 2) & 3);
            (high << 4 | low) as i8 - 32
        };
        Block {
            values: join(crumbs(&bytes[32..], index, 0), plane(bytes, index, 1, 2)),
            scale: half(bytes, 108),
            factors: from_fn(|group| factor(2 * index + group)),
            ..Block::default()
        }
    }
}

/// What Q4_K and Q5_K share: the scales, 16 factors of six bits, and four bits of each value from `low`.
fn read_with_nibbles(bytes: &[u8], index: usize, low: &[u8]) -> Block {
    let packed = &bytes[4..16];
    let factor = |which: usize| match index {
        0..4 => packed[index + 4 * which] & 63,
        _ => packed[index + 4] >> (4 * which) & 15 | packed[index - 4 + 4 * which] >> 6 << 4,
    };
    Block {
        values: plane(&low[index / 2 * BLOCK..], index % 2 * 4, 4, 0),
        scale: half(bytes, 0),
        shift: -half(bytes, 2),
        factors: [factor(0) as i8, 0],
        shift_factors: [factor(1) as i8, 0],
    }
}

pub struct Q4K;

impl Format for Q4K {
    const BYTES: usize = 144;
    const BITS: usize = 4;
    const ZERO: i32 = 0;
    const STRETCH: usize = 8;
    const HAS_SHIFT: bool = true;

    fn read(bytes: &[u8], index: usize) -> Block {
        read_with_nibbles(bytes, index, &bytes[16..])
    }
}

pub struct Q5K;

impl Format for Q5K {
    const BYTES: usize = 176;
    const BITS: usize = 5;
    const ZERO: i32 = 0;
    const STRETCH: usize = 8;
    const HAS_SHIFT: bool = true;

    fn read(bytes: &[u8], index: usize) -> Block {
        let block = read_with_nibbles(bytes, index, &bytes[48..]);
        Block { values: join(block.values, plane(&bytes[16..], index, 1, 4)), ..block }
    }
}

pub struct Q6K;

impl Format for Q6K {
    const BYTES: usize = 210;
    const BITS: usize = 6;
    const ZERO: i32 = 32;
    const STRETCH: usize = 8;
    const GROUPS: usize = 2;

    fn read(bytes: &[u8], index: usize) -> Block {
        let low = plane(&bytes[(index / 4 * 2 + index % 2) * BLOCK..], index % 4 / 2 * 4, 4, 0);
        Block {
            values: join(low, crumbs(&bytes[128..], index, 4)),
            scale: half(bytes, 208),
            factors: from_fn(|group| bytes[192 + 2 * index + group] as i8),
            ..Block::default()
        }
    }
}
