//! The choice of instruction set at run time.

use std::fmt;

use super::simd::{Dots, Kernel, Portable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// With VNNI too.
    Avx512Bf16,
    Avx512Vnni,
    Avx512,
    Avx2Vnni,
    Avx2,
    Portable,
}

impl Isa {
    /// Those that this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        let mut found = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw");
            let sets = [
                (Self::Avx512Bf16, avx512 && has!("avx512vnni") && has!("avx512bf16")),
                (Self::Avx512Vnni, avx512 && has!("avx512vnni")),
                (Self::Avx512, avx512),
                (Self::Avx2Vnni, avx2 && has!("avxvnni")),
                (Self::Avx2, avx2),
            ];
            found.extend(sets.into_iter().filter(|set| set.1).map(|set| set.0));
        }
        found.push(Self::Portable);
        found
    }

    /// `PAVIO_CPU_ISA=avx2` holds it to AVX2, so that one machine can show how others run.
    pub fn best() -> Self {
        let available = Self::available();
        let is_held = std::env::var("PAVIO_CPU_ISA").is_ok_and(|name| name.eq_ignore_ascii_case("avx2"));
        if is_held && available.contains(&Self::Avx2) { Self::Avx2 } else { available[0] }
    }

    /// Whether the inputs of a `bf16` matrix are rounded to `bf16` too, as they are on a GPU.
    pub fn rounds_to_bf16(self) -> bool {
        self == Self::Avx512Bf16
    }

    /// Whether two products of bytes are added in 16 bits, which the inputs of 8-bit weights must leave room for.
    pub fn sums_pairs_in_16_bits(self) -> bool {
        matches!(self, Self::Avx512 | Self::Avx2)
    }

    /// # Safety
    /// As for [`Kernel::run`].
    pub(super) unsafe fn run<K: Kernel>(self, kernel: &K, task: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            {
                use super::x86;
                if const { matches!(K::DOTS, Dots::Bf16) } {
                    return x86::run_avx512_bf16(kernel, task);
                }
                if const { matches!(K::DOTS, Dots::Bytes) } {
                    match self {
                        Self::Avx512Bf16 | Self::Avx512Vnni => return x86::run_avx512_vnni(kernel, task),
                        Self::Avx2Vnni => return x86::run_avx2_vnni(kernel, task),
                        _ => {}
                    }
                }
                match self {
                    Self::Avx512Bf16 | Self::Avx512Vnni | Self::Avx512 => {
                        return x86::run_avx512(kernel, task);
                    }
                    Self::Avx2Vnni | Self::Avx2 => return x86::run_avx2(kernel, task),
                    Self::Portable => {}
                }
            }
            if const { !matches!(K::DOTS, Dots::Bf16) } {
                kernel.run::<Portable>(task);
            }
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Bf16 => "AVX-512 with VNNI and BF16",
            Self::Avx512Vnni => "AVX-512 with VNNI",
            Self::Avx512 => "AVX-512",
            Self::Avx2Vnni => "AVX2 with VNNI",
            Self::Avx2 => "AVX2",
            Self::Portable => "portable code",
        })
    }
}
