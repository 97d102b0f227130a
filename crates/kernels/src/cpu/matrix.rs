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

/// One matrix, or the like matrices of a layer's experts.
pub struct PackedMatrix {
    cpu: Cpu,
    num_matrices: usize,
    num_outputs: usize,
    num_inputs: usize,
    runs: Vec<(Range<usize>, Panels)>,
}

/// Rows that take the same one of some panels' matrices.
pub struct Operands<'a> {
    pub matrix: usize,
    pub x: &'a [f32],
    pub outputs: Outputs,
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
    /// Each matrix has its segments, which are like the others'. All have the same even number of columns.
    pub fn load(cpu: &Cpu, dtype: DType, matrices: &[Vec<Segment>]) -> Result<Self> {
        let (mut runs, mut num_outputs) = (Vec::new(), 0);
        for (index, segment) in matrices[0].iter().enumerate() {
            let of_each = &Vec::from_iter(matrices.iter().map(|segments| segments[index]));
            let panels = match segment.format() {
                Some(format) => Panels::Blocks(BlockPanels::pack(cpu, format, of_each)?),
                None => Panels::Floats(FloatPanels::pack(cpu, dtype, of_each)?),
            };
            runs.push((num_outputs..num_outputs + segment.num_rows(), panels));
            num_outputs += segment.num_rows();
        }
        let (num_matrices, num_inputs) = (matrices.len(), matrices[0][0].num_columns);
        Ok(Self { cpu: cpu.clone(), num_matrices, num_outputs, num_inputs, runs })
    }

    /// Of one matrix.
    pub fn shape(&self) -> (usize, usize) {
        (self.num_outputs, self.num_inputs)
    }

    /// The updates fit the matrix, and their rows exist and do not overlap.
    pub fn project(&self, x: &Tensor, updates: &[(Range<usize>, &PackedLowRank)]) -> Result<Tensor> {
        self.project_groups(x, &[(0, 0..x.dim(0)?)], updates, None)
    }

    /// [`project`](Self::project), where each group names the matrix for the next rows. `biases` is `[matrices, outputs]`.
    pub fn project_groups(
        &self,
        x: &Tensor,
        groups: &[(usize, Range<usize>)],
        updates: &[(Range<usize>, &PackedLowRank)],
        biases: Option<&Tensor>,
    ) -> Result<Tensor> {
        let bias_of = |matrix: usize| biases.map(|biases| biases.get(matrix)?.to_vec1::<f32>());
        let biases = groups.iter().filter_map(|(matrix, _)| bias_of(*matrix)).collect::<Result<Vec<_>>>()?;
        let (num_rows, width) = x.dims2()?;
        if width != self.num_inputs {
            bail!("a matrix of {} inputs got rows of {width}", self.num_inputs);
        }
        let follow = |end, (matrix, rows): &(usize, Range<usize>)| {
            (*matrix < self.num_matrices && rows.start == end).then_some(rows.end)
        };
        if groups.iter().try_fold(0, follow) != Some(num_rows) {
            bail!("the groups {groups:?} do not divide {num_rows} rows among {} matrices", self.num_matrices);
        }
        // SAFETY: the runs cover the outputs, the groups cover the rows, and the rows' width is checked.
        with_slice(x, |x| unsafe {
            output(num_rows, self.num_outputs, |all| {
                for (columns, panels) in &self.runs {
                    let operands = groups.iter().map(|(matrix, rows)| {
                        let start = Shared(all.0.wrapping_add(rows.start * self.num_outputs + columns.start));
                        let outputs = Outputs { start, stride: self.num_outputs, width: columns.len() };
                        Operands { matrix: *matrix, x: &x[rows.start * width..rows.end * width], outputs }
                    });
                    match panels {
                        Panels::Floats(panels) => panels.multiply(&self.cpu, operands),
                        Panels::Blocks(panels) => panels.multiply(&self.cpu, operands),
                    }
                }
                low_rank::apply(&self.cpu, x, Shared(all.0), self.num_outputs, updates);
                self.cpu.pool.for_each(biases.len(), &|group| {
                    for row in groups[group].1.clone() {
                        let outputs = all.slice(row * self.num_outputs, self.num_outputs);
                        outputs.iter_mut().zip(&biases[group]).for_each(|(output, bias)| *output += bias);
                    }
                });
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

/// Memory for the rows of like segments, end to end, in groups of `group_rows`. `pack` fills each group from zeros.
pub fn pack_groups(
    cpu: &Cpu,
    segments: &[Segment],
    group_rows: usize,
    group_bytes: usize,
    pack: &(impl Fn(Segment, Range<usize>, &mut [u8]) -> Result<()> + Sync),
) -> Result<MmapMut> {
    let num_rows = segments[0].num_rows();
    let segment_groups = num_rows.div_ceil(group_rows);
    let num_groups = segments.len() * segment_groups;
    let mut memory = MmapMut::map_anon(num_groups * group_bytes)?;
    // Decode reads every page for each token, so larger pages save many walks. A refusal only costs that.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let bytes = Shared(memory.as_mut_ptr());
    let outcome = Mutex::new(Ok(()));
    cpu.pool.for_each(num_groups, &|group| {
        // SAFETY: groups divide the memory.
        let bytes = unsafe { bytes.slice(group * group_bytes, group_bytes) };
        let (segment, first_row) = (segments[group / segment_groups], group % segment_groups * group_rows);
        let packed = pack(segment, first_row..num_rows.min(first_row + group_rows), bytes);
        if packed.is_err() {
            *outcome.lock().expect("nothing panics under this lock") = packed;
        }
    });
    outcome.into_inner().expect("nothing panics under this lock").map(|()| memory)
}
