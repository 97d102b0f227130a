//! Vectors of 16 lanes, whatever the processor's own width.

use std::array::from_fn;

use half::f16;

pub const LANES: usize = 16;

/// The operations that the kernels are written in.
///
/// # Safety
/// Every function needs the implementation's instruction set, and a pointer must be valid for the elements that
/// the function names. No alignment is needed beyond the element's own.
#[allow(clippy::missing_safety_doc)]
pub trait Simd {
    /// Whether a vector is one register, of which there are 32.
    const WIDE: bool;
    /// Whether [`dot_bytes`](Self::dot_bytes) is one instruction.
    const VNNI: bool = false;
    /// Whether it has [`dot_pairs`](Self::dot_pairs), which then saves half of [`dot_bytes`](Self::dot_bytes)' work.
    const PAIRS: bool = false;
    /// Whether [`f32::mul_add`] is one instruction.
    const FUSED: bool = true;
    /// 16 `f32`.
    type Floats: Copy;
    /// 16 words: each an `i32`, four bytes or two `bf16`.
    type Ints: Copy;

    unsafe fn splat(x: f32) -> Self::Floats;
    unsafe fn load(from: *const f32) -> Self::Floats;
    unsafe fn load_f16(from: *const f16) -> Self::Floats;
    /// The `bf16` in the low or the high half of each of 16 words.
    unsafe fn load_bf16(from: *const u32, high: bool) -> Self::Floats;
    unsafe fn store(to: *mut f32, x: Self::Floats);
    unsafe fn to_f16(x: Self::Floats) -> [f16; LANES];
    /// Passes over a NaN in `a`.
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    unsafe fn splat_int(x: i32) -> Self::Ints;
    unsafe fn load_words(from: *const u8) -> Self::Ints;
    /// 16 signed bytes, each widened to a word.
    unsafe fn load_bytes(from: *const i8) -> Self::Ints;
    /// `low | (x >> from << to) & mask` for each word.
    unsafe fn merge_bits(low: Self::Ints, x: Self::Ints, from: u32, to: u32, mask: u32) -> Self::Ints;
    /// Replaces each byte, which is below 16, by that entry of `table`.
    unsafe fn look_up(table: [u8; 16], x: Self::Ints) -> Self::Ints;
    /// The dot product of each word's unsigned bytes in `a` with its signed ones in `b`, plus `c`. Without
    /// [`VNNI`](Self::VNNI), the two products of each half of a word must add up within 16 bits.
    unsafe fn dot_bytes(a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints;
    /// [`dot_bytes`](Self::dot_bytes) for each half of a word, in 16 bits. The sums must not overflow.
    #[inline(always)]
    unsafe fn dot_pairs(_a: Self::Ints, _b: Self::Ints, _c: Self::Ints) -> Self::Ints {
        unreachable!("this instruction set has no sums of 16 bits")
    }
    /// The sum of each word's signed halves, plus `c`.
    #[inline(always)]
    unsafe fn add_halves(_pairs: Self::Ints, _c: Self::Ints) -> Self::Ints {
        unreachable!("this instruction set has no sums of 16 bits")
    }
    /// The dot product of each word's two `bf16`, plus `c`. Only a kernel of [`Dots::Bf16`] has it.
    #[inline(always)]
    unsafe fn dot_bf16(_a: Self::Ints, _b: Self::Ints, _c: Self::Floats) -> Self::Floats {
        unreachable!("this instruction set has no bf16 products")
    }
    unsafe fn to_floats(x: Self::Ints) -> Self::Floats;

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    fn prefetch(_address: *const u8) {}
}

/// Work that is cut into numbered tasks.
pub trait Kernel: Sync {
    const DOTS: Dots = Dots::None;

    /// Implementations are `#[inline(always)]`, and so is all that they call in a hot loop: only then is it
    /// compiled for `S`'s instruction set. Plain loops are vectorised for it too.
    ///
    /// # Safety
    /// The processor has `S`'s instruction set, and `task` is one that the kernel was made for.
    unsafe fn run<S: Simd>(&self, task: usize);
}

/// The dot-product instructions that a kernel uses. It is compiled only for the instruction sets that differ in them.
pub enum Dots {
    None,
    Bytes,
    /// It runs only where [`Isa::rounds_to_bf16`](super::Isa::rounds_to_bf16).
    Bf16,
}

pub struct Portable;

// The trait's contract is the one reason for every operation here.
#[allow(unsafe_op_in_unsafe_fn)]
impl Simd for Portable {
    const WIDE: bool = false;
    const FUSED: bool = cfg!(target_arch = "aarch64");
    type Floats = [f32; LANES];
    type Ints = [i32; LANES];

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self::Floats {
        [x; LANES]
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Floats {
        *from.cast()
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self::Floats {
        let mut floats = [0.0; LANES];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(
            std::slice::from_raw_parts(from, LANES),
            &mut floats,
        );
        floats
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const u32, high: bool) -> Self::Floats {
        let words: [u32; LANES] = *from.cast();
        from_fn(|lane| f32::from_bits(if high { words[lane] & 0xffff_0000 } else { words[lane] << 16 }))
    }
    #[inline(always)]
    unsafe fn store(to: *mut f32, x: Self::Floats) {
        *to.cast() = x;
    }
    #[inline(always)]
    unsafe fn to_f16(x: Self::Floats) -> [f16; LANES] {
        x.map(f16::from_f32)
    }
    #[inline(always)]
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| larger(b[lane], a[lane]))
    }
    #[inline(always)]
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] + b[lane])
    }
    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] * b[lane])
    }
    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|lane| mul_add::<Self>(a[lane], b[lane], c[lane]))
    }
    #[inline(always)]
    unsafe fn splat_int(x: i32) -> Self::Ints {
        [x; LANES]
    }
    #[inline(always)]
    unsafe fn load_words(from: *const u8) -> Self::Ints {
        from.cast::<Self::Ints>().read_unaligned()
    }
    #[inline(always)]
    unsafe fn load_bytes(from: *const i8) -> Self::Ints {
        (*from.cast::<[i8; LANES]>()).map(i32::from)
    }
    #[inline(always)]
    unsafe fn merge_bits(low: Self::Ints, x: Self::Ints, from: u32, to: u32, mask: u32) -> Self::Ints {
        from_fn(|lane| low[lane] | (x[lane] as u32 >> from << to & mask) as i32)
    }
    #[inline(always)]
    unsafe fn look_up(table: [u8; 16], x: Self::Ints) -> Self::Ints {
        x.map(|word| i32::from_ne_bytes(word.to_ne_bytes().map(|index| table[usize::from(index & 15)])))
    }
    #[inline(always)]
    unsafe fn dot_bytes(a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        let product = |lane: usize, at: u32| (a[lane] >> at & 0xff) * (b[lane] << (24 - at) >> 24);
        from_fn(|lane| [0, 8, 16, 24].iter().fold(c[lane], |sum, &at| sum + product(lane, at)))
    }
    #[inline(always)]
    unsafe fn to_floats(x: Self::Ints) -> Self::Floats {
        from_fn(|lane| x[lane] as f32)
    }
}

/// `a * b + c`, for plain loops.
#[inline(always)]
pub fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// `e^x` within 3e-7 of its value, 0 below -87 and about 1e38 above 88. Unlike [`f32::exp`], it vectorises.
#[inline(always)]
pub fn exp<S: Simd>(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its product with the integer is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let clamped = x.clamp(-87.0, 88.0);
    let rounded = mul_add::<S>(clamped, std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = mul_add::<S>(twos, -LN_2_LOW, mul_add::<S>(twos, -LN_2_HIGH, clamped));
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = mul_add::<S>(series, rest, coefficient);
    }
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power_of_two }
}

#[inline(always)]
pub fn sigmoid<S: Simd>(x: f32) -> f32 {
    1.0 / (1.0 + exp::<S>(-x))
}

/// Folds `map` of each element lane by lane, and then the lanes: an order that vectorises.
#[inline(always)]
pub fn reduce(xs: &[f32], start: f32, map: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; LANES];
    let (chunks, rest) = xs.as_chunks::<LANES>();
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], map(chunk[lane]));
        }
    }
    for (lane, &x) in lanes.iter_mut().zip(rest) {
        *lane = combine(*lane, map(x));
    }
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

/// The larger of two, passing over a NaN in `b`. Unlike [`f32::max`], it is one instruction.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
pub fn max(xs: &[f32]) -> f32 {
    reduce(xs, f32::NEG_INFINITY, |x| x, larger)
}

#[inline(always)]
pub fn sum(xs: &[f32], map: impl Fn(f32) -> f32) -> f32 {
    reduce(xs, 0.0, map, |a, b| a + b)
}
