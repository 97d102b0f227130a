//! Weight matrices: runs of outputs, each packed as floats or as blocks.

use std::{ops::Range, sync::Mutex};

use candle_core::{DType, Device, Result, Tensor, bail};
use memmap2::MmapMut;

use super::{
    Cpu, PackedLowRank, Shared, blocks::BlockPanels, floats::FloatPanels, low_rank, output, with_slice,
};
use crate::spec::Segment;

enum Panels {
    Floats(FloatPanels),
    Blocks(BlockPanels),
}

pub struct PackedMatrix {
    cpu: Cpu,
    num_outputs: usize,
    num_inputs: usize,
    runs: Vec<(Range<usize>, Panels)>,
}

/// Some columns of a product's rows.
pub struct Outputs {
    start: Shared<f32>,
    stride: usize,
    width: usize,
}

impl Outputs {
    /// Writes as many of `sums` as there are columns from `first`.
    ///
    /// # Safety
    /// The row and that column exist, and nothing else uses these outputs meanwhile.
    #[inline(always)]
    pub unsafe fn write<const LEN: usize>(&self, row: usize, first: usize, sums: &[f32; LEN]) {
        // SAFETY: as the caller promises.
        unsafe {
            let to = self.start.0.add(row * self.stride + first);
            match self.width - first {
                left if left < LEN => to.copy_from_nonoverlapping(sums.as_ptr(), left),
                _ => to.cast::<[f32; LEN]>().write(*sums),
            }
        }
    }
}

impl PackedMatrix {
    /// The segments have the same even number of columns.
    pub fn load(cpu: &Cpu, dtype: DType, segments: &[Segment]) -> Result<Self> {
        let (mut runs, mut num_outputs) = (Vec::new(), 0);
        for &segment in segments {
            let panels = match segment.format() {
                Some(format) => Panels::Blocks(BlockPanels::pack(cpu, format, segment)?),
                None => Panels::Floats(FloatPanels::pack(cpu, dtype, segment)?),
            };
            runs.push((num_outputs..num_outputs + segment.num_rows(), panels));
            num_outputs += segment.num_rows();
        }
        Ok(Self { cpu: cpu.clone(), num_outputs, num_inputs: segments[0].num_columns, runs })
    }

    /// The updates fit the matrix, and their rows exist and do not overlap.
    pub fn project(&self, x: &Tensor, updates: &[(Range<usize>, &PackedLowRank)]) -> Result<Tensor> {
        let (num_rows, width) = x.dims2()?;
        if width != self.num_inputs {
            bail!("a matrix of {} inputs got rows of {width}", self.num_inputs);
        }
        // SAFETY: the runs cover the outputs, and the rows' width is checked.
        with_slice(x, |x| unsafe {
            output(num_rows, self.num_outputs, |all| {
                for (columns, panels) in &self.runs {
                    let start = Shared(all.0.wrapping_add(columns.start));
                    let outputs = Outputs { start, stride: self.num_outputs, width: columns.len() };
                    match panels {
                        Panels::Floats(panels) => panels.multiply(&self.cpu, x, outputs),
                        Panels::Blocks(panels) => panels.multiply(&self.cpu, x, outputs),
                    }
                }
                low_rank::apply(&self.cpu, x, all, self.num_outputs, updates);
            })
        })
    }

    pub fn rows(&self, ids: &[u32]) -> Result<Tensor> {
        let mut rows = vec![0.0; ids.len() * self.num_inputs];
        for (&id, row) in ids.iter().zip(rows.chunks_mut(self.num_inputs)) {
            let id = id as usize;
            match self.runs.iter().find(|run| run.0.contains(&id)) {
                Some((outputs, Panels::Floats(panels))) => panels.unpack(id - outputs.start, row),
                Some((outputs, Panels::Blocks(panels))) => panels.unpack(id - outputs.start, row),
                None => bail!("a matrix of {} rows has no row {id}", self.num_outputs),
            }
        }
        Tensor::from_vec(rows, (ids.len(), self.num_inputs), &Device::Cpu)
    }
}

/// Memory for a segment's rows in groups of `group_rows`, each of which `pack` fills from zeros.
pub fn pack_groups(
    cpu: &Cpu,
    segment: Segment,
    group_rows: usize,
    group_bytes: usize,
    pack: &(impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync),
) -> Result<MmapMut> {
    let num_rows = segment.num_rows();
    let num_groups = num_rows.div_ceil(group_rows);
    let mut memory = MmapMut::map_anon(num_groups * group_bytes)?;
    // Decode reads every page for each token, so larger pages save many walks. A refusal only costs that.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let bytes = Shared(memory.as_mut_ptr());
    let outcome = Mutex::new(Ok(()));
    cpu.pool.for_each(num_groups, &|group| {
        // SAFETY: groups divide the memory.
        let bytes = unsafe { bytes.slice(group * group_bytes, group_bytes) };
        let packed = pack(group * group_rows..num_rows.min((group + 1) * group_rows), bytes);
        if packed.is_err() {
            *outcome.lock().expect("nothing panics under this lock") = packed;
        }
    });
    outcome.into_inner().expect("nothing panics under this lock").map(|()| memory)
}
