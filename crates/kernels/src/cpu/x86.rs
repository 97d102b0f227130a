//! [`Simd`] in AVX-512 and in AVX2.

// The trait's contract is the one reason for every operation here.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

use half::f16;

use super::simd::{Kernel, Simd};

/// # Safety
/// As for [`Kernel::run`].
#[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c")]
pub unsafe fn run_avx512(kernel: &impl Kernel, task: usize) {
    kernel.run::<Avx512>(task);
}

/// # Safety
/// As for [`Kernel::run`].
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn run_avx2(kernel: &impl Kernel, task: usize) {
    kernel.run::<Avx2>(task);
}

#[inline(always)]
fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

struct Avx512;

impl Simd for Avx512 {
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
    unsafe fn load_i8_pairs(from: *const i8) -> __m512i {
        _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast()))
    }
    #[inline(always)]
    unsafe fn dot_add(a: __m512i, b: __m512i, c: __m512i) -> __m512i {
        _mm512_add_epi32(_mm512_madd_epi16(a, b), c)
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

struct Avx2;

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

impl Simd for Avx2 {
    const WIDE: bool = false;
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
    unsafe fn load_i8_pairs(from: *const i8) -> Self::Ints {
        halves!(half => _mm256_cvtepi8_epi16(_mm_loadu_si128(from.add(16 * half).cast())))
    }
    #[inline(always)]
    unsafe fn dot_add(a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        halves!(half => _mm256_add_epi32(_mm256_madd_epi16(a[half], b[half]), c[half]))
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
