//! Weight matrices packed as panels, and their product with activations.

use std::{marker::PhantomData, sync::Mutex};

use candle_core::{DType, Device, Result, Tensor, bail};
use half::{bf16, f16};
use memmap2::MmapMut;

use super::{
    Cpu, Shared, output,
    simd::{self, Kernel, LANES, Simd},
    tile::{self, BLOCK, Element, InputBlock, MAX_ROWS, Strided, Sums, WeightBlock},
    with_slice,
};
use crate::{Precision, Quantization, matrix::ReadRows};

/// The panels of one task. Their weights stay in the second-level cache while the rows pass.
const GROUP_PANELS: usize = 4;
const GROUP_OUTPUTS: usize = GROUP_PANELS * LANES;

/// What a panel is an array of.
trait Unit: bytemuck::Pod + Send + Sync {
    /// What a row of activations is an array of.
    type Input: Sync;
    /// A panel's units for a row's `num_inputs` floats.
    fn per_panel(num_inputs: usize) -> usize;
    fn pack(panel: &mut [Self], lane: usize, weights: &[f32]);
    fn unpack(panel: &[Self], lane: usize, weights: &mut [f32]);
    /// # Safety
    /// As for [`tile::accumulate`], with `rows.stride` inputs.
    unsafe fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        sums: &mut Sums<S, ROWS, PANELS>,
        rows: Strided<Self::Input>,
        panels: Strided<Self>,
    );
}

impl<E: Element> Unit for E {
    type Input = f32;

    fn per_panel(num_inputs: usize) -> usize {
        num_inputs * LANES
    }

    fn pack(panel: &mut [Self], lane: usize, weights: &[f32]) {
        for (input, &weight) in weights.iter().enumerate() {
            panel[E::index(input, lane)] = E::from_f32(weight);
        }
    }

    fn unpack(panel: &[Self], lane: usize, weights: &mut [f32]) {
        for (input, weight) in weights.iter_mut().enumerate() {
            *weight = panel[E::index(input, lane)].to_f32();
        }
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        sums: &mut Sums<S, ROWS, PANELS>,
        rows: Strided<f32>,
        panels: Strided<E>,
    ) {
        let num_inputs = rows.stride;
        // SAFETY: as the caller promises.
        unsafe {
            tile::accumulate::<S, E, ROWS, PANELS>(sums, rows, panels, num_inputs, tile::WEIGHT_LOOKAHEAD)
        }
    }
}

/// The scale that maps a block's largest magnitude to `limit`, and its inverse.
#[inline(always)]
fn scale_of(block: &[f32; BLOCK], limit: f32) -> (f32, f32) {
    let scale = simd::reduce(block, 0.0, f32::abs, simd::larger) / limit;
    (scale, if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 })
}

impl Unit for WeightBlock {
    type Input = InputBlock;

    fn per_panel(num_inputs: usize) -> usize {
        num_inputs / BLOCK
    }

    fn pack(panel: &mut [Self], lane: usize, weights: &[f32]) {
        for (block, weights) in panel.iter_mut().zip(weights.as_chunks().0) {
            let (scale, inverse) = scale_of(weights, 127.0);
            block.scales[lane] = f16::from_f32(scale);
            // Halves round away from zero, as in GGUF; `f32::round` would be a call for each weight.
            let values = weights.map(|weight| (weight * inverse + 0.499_999_97_f32.copysign(weight)) as i8);
            for (pair, values) in block.values.iter_mut().zip(values.as_chunks().0) {
                pair[lane] = *values;
            }
        }
    }

    fn unpack(panel: &[Self], lane: usize, weights: &mut [f32]) {
        for (input, weight) in weights.iter_mut().enumerate() {
            let block = &panel[input / BLOCK];
            *weight =
                f32::from(block.values[input % BLOCK / 2][lane][input % 2]) * block.scales[lane].to_f32();
        }
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        sums: &mut Sums<S, ROWS, PANELS>,
        rows: Strided<InputBlock>,
        panels: Strided<Self>,
    ) {
        let num_blocks = rows.stride;
        // SAFETY: as the caller promises.
        unsafe { tile::accumulate_blocks::<S, ROWS, PANELS>(sums, rows, panels, num_blocks) }
    }
}

#[derive(Clone, Copy)]
enum Format {
    F32,
    F16,
    Bf16,
    Q8_0,
}

/// Evaluates `$body` with `$unit` as the format's [`Unit`].
macro_rules! with_unit {
    ($format:expr, $unit:ident => $body:expr) => {
        match $format {
            Format::F32 => with_unit!(@ f32, $unit, $body),
            Format::F16 => with_unit!(@ f16, $unit, $body),
            Format::Bf16 => with_unit!(@ bf16, $unit, $body),
            Format::Q8_0 => with_unit!(@ WeightBlock, $unit, $body),
        }
    };
    (@ $type:ty, $unit:ident, $body:expr) => {{
        type $unit = $type;
        $body
    }};
}

/// Panels end to end, padded with zeros to whole groups.
pub struct PackedMatrix {
    cpu: Cpu,
    format: Format,
    num_outputs: usize,
    num_inputs: usize,
    memory: MmapMut,
}

impl PackedMatrix {
    /// `num_inputs` is even.
    pub fn load(
        cpu: &Cpu,
        precision: Precision,
        num_outputs: usize,
        num_inputs: usize,
        read_rows: ReadRows,
    ) -> Result<Self> {
        let format = match (precision.quantization_for(num_inputs), precision.dtype) {
            (Some(Quantization::Q8_0), _) => Format::Q8_0,
            (None, DType::F16) => Format::F16,
            (None, DType::BF16) => Format::Bf16,
            (None, _) => Format::F32,
        };
        let memory = with_unit!(format, U => pack::<U>(cpu, num_outputs, num_inputs, read_rows))?;
        Ok(Self { cpu: cpu.clone(), format, num_outputs, num_inputs, memory })
    }

    pub fn project(&self, x: &Tensor) -> Result<Tensor> {
        let (num_rows, width) = x.dims2()?;
        if width != self.num_inputs {
            bail!("a matrix of {} inputs got rows of {width}", self.num_inputs);
        }
        with_slice(x, |x| match self.format {
            Format::F32 => self.multiply::<f32>(x, num_rows),
            Format::F16 => self.multiply::<f16>(x, num_rows),
            Format::Bf16 => self.multiply::<bf16>(x, num_rows),
            Format::Q8_0 => self.multiply::<WeightBlock>(&quantize_inputs(&self.cpu, x), num_rows),
        })
    }

    fn multiply<U: Unit>(&self, inputs: &[U::Input], num_rows: usize) -> Result<Tensor> {
        output(num_rows, self.num_outputs, |outputs| {
            let product = Product::<U> { matrix: self, inputs, num_rows, outputs, unit: PhantomData };
            // SAFETY: there is a task for each group, and `project` checked the rows' width.
            unsafe { self.cpu.run(self.num_outputs.div_ceil(GROUP_OUTPUTS), &product) }
        })
    }

    pub fn rows(&self, ids: &[u32]) -> Result<Tensor> {
        let mut rows = vec![0.0; ids.len() * self.num_inputs];
        for (&id, row) in ids.iter().zip(rows.chunks_mut(self.num_inputs)) {
            let id = id as usize;
            if id >= self.num_outputs {
                bail!("a matrix of {} rows has no row {id}", self.num_outputs);
            }
            with_unit!(self.format, U => {
                let len = U::per_panel(self.num_inputs);
                U::unpack(&bytemuck::cast_slice(&self.memory)[id / LANES * len..][..len], id % LANES, row);
            });
        }
        Tensor::from_vec(rows, (ids.len(), self.num_inputs), &Device::Cpu)
    }
}

fn pack<U: Unit>(cpu: &Cpu, num_outputs: usize, num_inputs: usize, read_rows: ReadRows) -> Result<MmapMut> {
    let (num_groups, panel_len) = (num_outputs.div_ceil(GROUP_OUTPUTS), U::per_panel(num_inputs));
    let mut memory = MmapMut::map_anon(num_groups * GROUP_PANELS * panel_len * size_of::<U>())?;
    // Decode reads every page for each token, so larger pages save many walks. A refusal only costs that.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let units = Shared(memory.as_mut_ptr().cast::<U>());
    let outcome = Mutex::new(Ok(()));
    cpu.pool.for_each(num_groups, &|group| {
        // SAFETY: groups divide the memory, whose pages are aligned for any unit.
        let panels = unsafe { units.slice(group * GROUP_PANELS * panel_len, GROUP_PANELS * panel_len) };
        let rows = group * GROUP_OUTPUTS..num_outputs.min((group + 1) * GROUP_OUTPUTS);
        let packed = read_rows(rows).and_then(|rows| {
            with_slice(&rows.to_dtype(DType::F32)?, |rows| {
                for (index, row) in rows.chunks(num_inputs).enumerate() {
                    U::pack(&mut panels[index / LANES * panel_len..][..panel_len], index % LANES, row);
                }
                Ok(())
            })
        });
        if packed.is_err() {
            *outcome.lock().expect("nothing panics under this lock") = packed;
        }
    });
    outcome.into_inner().expect("nothing panics under this lock").map(|()| memory)
}

fn quantize_inputs(cpu: &Cpu, x: &[f32]) -> Vec<InputBlock> {
    const TASK_BLOCKS: usize = 512;
    struct Quantize<'a>(&'a [[f32; BLOCK]], Shared<InputBlock>);

    impl Kernel for Quantize<'_> {
        #[inline(always)]
        unsafe fn run<S: Simd>(&self, task: usize) {
            // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
            const ROUNDER: f32 = 12_582_912.0;
            let start = task * TASK_BLOCKS;
            let floats = &self.0[start..self.0.len().min(start + TASK_BLOCKS)];
            // SAFETY: there are as many blocks out as in, and tasks divide them.
            for (floats, block) in floats.iter().zip(unsafe { self.1.slice(start, floats.len()) }) {
                let (scale, inverse) = scale_of(floats, 32_767.0);
                block.scale = scale;
                for (value, x) in block.values.iter_mut().zip(floats) {
                    *value = (x * inverse + ROUNDER).to_bits() as i16;
                }
            }
        }
    }

    let floats = x.as_chunks().0;
    let mut blocks = vec![bytemuck::Zeroable::zeroed(); floats.len()];
    // SAFETY: the tasks cover the blocks.
    unsafe { cpu.run(floats.len().div_ceil(TASK_BLOCKS), &Quantize(floats, Shared(blocks.as_mut_ptr()))) };
    blocks
}

/// A task computes one group's outputs for all rows.
struct Product<'a, U: Unit> {
    matrix: &'a PackedMatrix,
    inputs: &'a [U::Input],
    num_rows: usize,
    outputs: Shared<f32>,
    unit: PhantomData<U>,
}

impl<U: Unit> Product<'_, U> {
    #[inline(always)]
    unsafe fn tiles<S: Simd, const ROWS: usize, const PANELS: usize>(&self, group: usize, first_row: usize) {
        let PackedMatrix { num_outputs, num_inputs, ref memory, .. } = *self.matrix;
        let (row_len, panel_len) = (self.inputs.len() / self.num_rows, U::per_panel(num_inputs));
        for first_panel in (group * GROUP_PANELS..(group + 1) * GROUP_PANELS).step_by(PANELS) {
            // SAFETY: the rows exist, groups are whole, and this task alone writes its group's outputs.
            unsafe {
                let rows = Strided { start: self.inputs.as_ptr().add(first_row * row_len), stride: row_len };
                let start = memory.as_ptr().cast::<U>().add(first_panel * panel_len);
                let mut sums = [[S::splat(0.0); PANELS]; ROWS];
                U::accumulate::<S, ROWS, PANELS>(&mut sums, rows, Strided { start, stride: panel_len });
                let mut tile = [[[0.0; LANES]; PANELS]; ROWS];
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        S::store(tile[row][panel].as_mut_ptr(), sums[row][panel]);
                    }
                }
                let first_output = (first_panel * LANES).min(num_outputs);
                for (row, sums) in tile.iter().enumerate() {
                    let (sums, at) = (sums.as_flattened(), (first_row + row) * num_outputs + first_output);
                    match num_outputs - first_output {
                        left if left < sums.len() => {
                            self.outputs.slice(at, left).copy_from_slice(&sums[..left])
                        }
                        _ => self.outputs.slice(at, sums.len()).copy_from_slice(sums),
                    }
                }
            }
        }
    }
}

impl<U: Unit> Kernel for Product<'_, U> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, group: usize) {
        let mut row = 0;
        // Tiles of even height: 8 rows run faster as 4 and 4 than as 6 and 2.
        for tiles_left in (1..=self.num_rows.div_ceil(MAX_ROWS)).rev() {
            let height = (self.num_rows - row).div_ceil(tiles_left);
            // SAFETY: the tiles divide the rows. Each shape is the widest whose sums fit in registers.
            unsafe {
                match height {
                    1 => self.tiles::<S, 1, 4>(group, row),
                    2 if S::WIDE => self.tiles::<S, 2, 4>(group, row),
                    3 if S::WIDE => self.tiles::<S, 3, 4>(group, row),
                    4 if S::WIDE => self.tiles::<S, 4, 4>(group, row),
                    5 if S::WIDE => self.tiles::<S, 5, 4>(group, row),
                    6 if S::WIDE => self.tiles::<S, 6, 4>(group, row),
                    2 => self.tiles::<S, 2, 2>(group, row),
                    3 => self.tiles::<S, 3, 1>(group, row),
                    4 => self.tiles::<S, 4, 1>(group, row),
                    5 => self.tiles::<S, 5, 1>(group, row),
                    _ => self.tiles::<S, 6, 1>(group, row),
                }
            }
            row += height;
        }
    }
}
