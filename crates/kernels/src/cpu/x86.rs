//! [`Simd`] in AVX-512 and in AVX2.

// The trait's contract is the one reason for every operation here.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

use half::f16;

use super::simd::{Kernel, LANES, Simd};

/// Defines a function that runs a kernel compiled for these features.
macro_rules! entry {
    ($name:ident, $simd:ty, $features:literal) => {
        /// # Safety
        /// As for [`Kernel::run`].
        #[target_feature(enable = "avx2,fma,f16c")]
        #[target_feature(enable = $features)]
        pub unsafe fn $name(kernel: &impl Kernel, task: usize) {
            kernel.run::<$simd>(task);
        }
    };
}

entry!(run_avx512_bf16, Avx512<true>, "avx512f,avx512bw,avx512vnni,avx512bf16");
entry!(run_avx512_vnni, Avx512<true>, "avx512f,avx512bw,avx512vnni");
entry!(run_avx512, Avx512<false>, "avx512f,avx512bw");
entry!(run_avx2_vnni, Avx2<true>, "avxvnni");
entry!(run_avx2, Avx2<false>, "avx2");

/// Into the second-level cache, which can wait for more lines at once than the first.
#[inline(always)]
fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

struct Avx512<const VNNI: bool>;

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const VNNI: bool = VNNI;
    const WIDE: bool = true;
    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    unsafe fn splat(x: f32) -> __m512 {
        _mm512_set1_ps(x)
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> __m512 {
        _mm512_loadu_ps(from)
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> __m512 {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const u32, high: bool) -> __m512 {
        let words = _mm512_loadu_si512(from.cast());
        let bits = if high {
            _mm512_and_si512(words, _mm512_set1_epi32(-0x1_0000))
        } else {
            _mm512_slli_epi32::<16>(words)
        };
        _mm512_castsi512_ps(bits)
    }
    #[inline(always)]
    unsafe fn store(to: *mut f32, x: __m512) {
        _mm512_storeu_ps(to, x);
    }
    #[inline(always)]
    unsafe fn to_f16(x: __m512) -> [f16; LANES] {
        std::mem::transmute(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
    }
    #[inline(always)]
    unsafe fn max(a: __m512, b: __m512) -> __m512 {
        _mm512_max_ps(a, b)
    }
    #[inline(always)]
    unsafe fn add(a: __m512, b: __m512) -> __m512 {
        _mm512_add_ps(a, b)
    }
    #[inline(always)]
    unsafe fn mul(a: __m512, b: __m512) -> __m512 {
        _mm512_mul_ps(a, b)
    }
    #[inline(always)]
    unsafe fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 {
        _mm512_fmadd_ps(a, b, c)
    }
    #[inline(always)]
    unsafe fn splat_int(x: i32) -> __m512i {
        _mm512_set1_epi32(x)
    }
    #[inline(always)]
    unsafe fn load_words(from: *const u8) -> __m512i {
        _mm512_loadu_si512(from.cast())
    }
    #[inline(always)]
    unsafe fn load_bytes(from: *const i8) -> __m512i {
        _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))
    }
    #[inline(always)]
    unsafe fn merge_bits(low: __m512i, x: __m512i, from: u32, to: u32, mask: u32) -> __m512i {
        let moved = if from > to {
            _mm512_srlv_epi32(x, _mm512_set1_epi32((from - to) as i32))
        } else {
            _mm512_sllv_epi32(x, _mm512_set1_epi32((to - from) as i32))
        };
        _mm512_or_si512(low, _mm512_and_si512(moved, _mm512_set1_epi32(mask as i32)))
    }
    #[inline(always)]
    unsafe fn look_up(table: [u8; 16], x: __m512i) -> __m512i {
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), x)
    }
    #[inline(always)]
    unsafe fn dot_bytes(a: __m512i, b: __m512i, c: __m512i) -> __m512i {
        if VNNI {
            _mm512_dpbusd_epi32(c, a, b)
        } else {
            _mm512_add_epi32(_mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1)), c)
        }
    }
    #[inline(always)]
    unsafe fn dot_bf16(a: __m512i, b: __m512i, c: __m512) -> __m512 {
        let [a, b] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([a, b]);
        _mm512_dpbf16_ps(c, a, b)
    }
    #[inline(always)]
    unsafe fn to_floats(x: __m512i) -> __m512 {
        _mm512_cvtepi32_ps(x)
    }
    #[inline(always)]
    fn prefetch(address: *const u8) {
        prefetch(address);
    }
}

struct Avx2<const VNNI: bool>;

/// Evaluates an expression for the low and the high register of a vector.
macro_rules! halves {
    ($half:ident => $expression:expr) => {
        [
            {
                let $half = 0;
                $expression
            },
            {
                let $half = 1;
                $expression
            },
        ]
    };
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const VNNI: bool = VNNI;
    const WIDE: bool = false;
    const PAIRS: bool = !VNNI;
    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self::Floats {
        [_mm256_set1_ps(x); 2]
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Floats {
        halves!(half => _mm256_loadu_ps(from.add(8 * half)))
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self::Floats {
        halves!(half => _mm256_cvtph_ps(_mm_loadu_si128(from.add(8 * half).cast())))
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const u32, high: bool) -> Self::Floats {
        halves!(half => {
            let words = _mm256_loadu_si256(from.add(8 * half).cast());
            let mask = _mm256_set1_epi32(-0x1_0000);
            _mm256_castsi256_ps(if high { _mm256_and_si256(words, mask) } else { _mm256_slli_epi32::<16>(words) })
        })
    }
    #[inline(always)]
    unsafe fn store(to: *mut f32, x: Self::Floats) {
        _mm256_storeu_ps(to, x[0]);
        _mm256_storeu_ps(to.add(8), x[1]);
    }
    #[inline(always)]
    unsafe fn to_f16(x: Self::Floats) -> [f16; LANES] {
        std::mem::transmute(halves!(half => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x[half])))
    }
    #[inline(always)]
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        halves!(half => _mm256_max_ps(a[half], b[half]))
    }
    #[inline(always)]
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        halves!(half => _mm256_add_ps(a[half], b[half]))
    }
    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        halves!(half => _mm256_mul_ps(a[half], b[half]))
    }
    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        halves!(half => _mm256_fmadd_ps(a[half], b[half], c[half]))
    }
    #[inline(always)]
    unsafe fn splat_int(x: i32) -> Self::Ints {
        [_mm256_set1_epi32(x); 2]
    }
    #[inline(always)]
    unsafe fn load_words(from: *const u8) -> Self::Ints {
        halves!(half => _mm256_loadu_si256(from.add(32 * half).cast()))
    }
    #[inline(always)]
    unsafe fn load_bytes(from: *const i8) -> Self::Ints {
        halves!(half => _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.add(8 * half).cast())))
    }
    #[inline(always)]
    unsafe fn merge_bits(low: Self::Ints, x: Self::Ints, from: u32, to: u32, mask: u32) -> Self::Ints {
        halves!(half => {
            let moved = if from > to {
                _mm256_srlv_epi32(x[half], _mm256_set1_epi32((from - to) as i32))
            } else {
                _mm256_sllv_epi32(x[half], _mm256_set1_epi32((to - from) as i32))
            };
            _mm256_or_si256(low[half], _mm256_and_si256(moved, _mm256_set1_epi32(mask as i32)))
        })
    }
    #[inline(always)]
    unsafe fn look_up(table: [u8; 16], x: Self::Ints) -> Self::Ints {
        let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
        halves!(half => _mm256_shuffle_epi8(table, x[half]))
    }
    #[inline(always)]
    unsafe fn dot_bytes(a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        halves!(half => if VNNI {
            _mm256_dpbusd_avx_epi32(c[half], a[half], b[half])
        } else {
            let pairs = _mm256_maddubs_epi16(a[half], b[half]);
            _mm256_add_epi32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)), c[half])
        })
    }
    #[inline(always)]
    unsafe fn dot_pairs(a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        halves!(half => _mm256_add_epi16(_mm256_maddubs_epi16(a[half], b[half]), c[half]))
    }
    #[inline(always)]
    unsafe fn add_halves(pairs: Self::Ints, c: Self::Ints) -> Self::Ints {
        halves!(half => _mm256_add_epi32(_mm256_madd_epi16(pairs[half], _mm256_set1_epi16(1)), c[half]))
    }
    #[inline(always)]
    unsafe fn to_floats(x: Self::Ints) -> Self::Floats {
        halves!(half => _mm256_cvtepi32_ps(x[half]))
    }
    #[inline(always)]
    fn prefetch(address: *const u8) {
        prefetch(address);
    }
}
