//! Matrices of 4-bit integers from AWQ, GPTQ and compressed-tensors, repacked as GGML blocks while they are read.

use std::{collections::BTreeMap, ops::Range};

use candle_core::{Result, bail};
use half::f16;
use safetensors::Dtype;

use super::{Encoding, Stored};
use crate::{
    ModelError,
    packing::{Integers, Library},
};

/// Values in an `i32`, from its lowest bits.
const WORD: usize = 8;
const BLOCK: usize = 32;
/// Where AWQ puts each of eight neighbours in their word.
const AWQ_PLACES: [usize; WORD] = [0, 4, 1, 5, 2, 6, 3, 7];
const MIDDLE: u8 = 8;

/// One matrix's tensors.
#[derive(Clone)]
struct Packed {
    settings: Integers,
    name: String,
    num_outputs: usize,
    num_inputs: usize,
    group_size: usize,
    values: Stored,
    scales: Stored,
    zeros: Option<Stored>,
    /// Each input's group.
    groups: Option<Stored>,
}

/// What they hold.
struct Loaded {
    values: Vec<u8>,
    scales: Vec<f32>,
    zeros: Option<Vec<u8>>,
}

/// Replaces each packed matrix's tensors by its weight.
pub fn unpack(
    settings: Integers,
    tensors: &mut BTreeMap<String, Stored>,
) -> std::result::Result<(), ModelError> {
    let ends = match settings.library {
        Library::CompressedTensors => {
            [".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_g_idx"]
        }
        Library::Awq | Library::Gptq { .. } => [".qweight", ".scales", ".qzeros", ".g_idx"],
    };
    for name in Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(ends[0])?.to_owned())))
    {
        tensors.remove(&format!("{name}.weight_shape"));
        let packed = Packed::new(settings, &name, ends.map(|end| tensors.remove(&format!("{name}{end}"))));
        let misfit = || {
            format!("the packed tensors of {name} do not have the shapes that quantization_config implies")
        };
        tensors
            .insert(format!("{name}.weight"), packed.ok_or_else(|| ModelError::Mismatch(misfit()))?.weight());
    }
    Ok(())
}

fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 2] >> (index % 2 * 4) & 15
}

impl Packed {
    fn new(
        settings: Integers,
        name: &str,
        [values, scales, zeros, groups]: [Option<Stored>; 4],
    ) -> Option<Self> {
        let (values, scales) = (values?, scales?);
        let [first, second] = values.shape[..] else { return None };
        let (num_outputs, num_inputs) = match settings.library {
            Library::Awq => (second * WORD, first),
            Library::Gptq { .. } => (second, first * WORD),
            Library::CompressedTensors => (first, second * WORD),
        };
        let group_size = settings.group_size.unwrap_or(num_inputs.max(1));
        let (num_groups, num_words) = (num_inputs.div_ceil(group_size), num_outputs.div_ceil(WORD));
        let (of_scales, of_zeros) = match settings.library {
            Library::CompressedTensors => ([num_outputs, num_groups], [num_words, num_groups]),
            _ => ([num_groups, num_outputs], [num_groups, num_words]),
        };
        let is_words =
            |it: &Stored, shape: &[usize]| it.encoding == Encoding::Other(Dtype::I32) && it.shape == shape;
        let fits = num_inputs.is_multiple_of(BLOCK)
            && is_words(&values, &[first, second])
            && scales.shape == of_scales
            && zeros.as_ref().map_or(settings.is_symmetric, |zeros| is_words(zeros, &of_zeros))
            && groups.as_ref().is_none_or(|groups| is_words(groups, &[num_inputs]));
        fits.then(|| Self {
            settings,
            name: name.to_owned(),
            num_outputs,
            num_inputs,
            group_size,
            values,
            scales,
            zeros,
            groups,
        })
    }

    fn weight(self) -> Stored {
        let (shape, twin) = (vec![self.num_outputs, self.num_inputs], self.clone());
        let encoding = Encoding::Blocks(self.settings.format());
        Stored::derived_from_whole(
            shape,
            encoding,
            move || twin.load(),
            move |loaded, rows| self.repack(loaded, rows),
        )
    }

    fn load(&self) -> Result<Loaded> {
        let groups = self.groups.as_ref().map(Stored::read_all_bytes).transpose()?.unwrap_or_default();
        let mut groups = groups.as_chunks().0.iter().enumerate();
        if groups.any(|(input, group)| u32::from_le_bytes(*group) as usize != input / self.group_size) {
            bail!(
                "the inputs of {} are reordered by activation, which Pavio cannot read; serve a GGUF file",
                self.name
            );
        }
        let mut zeros = self.zeros.as_ref().map(Stored::read_all_bytes).transpose()?;
        if let (Some(zeros), Library::Gptq { is_first_format: true }) = (&mut zeros, self.settings.library) {
            for word in zeros.as_chunks_mut().0 {
                *word = u32::from_le_bytes(*word).wrapping_add(0x1111_1111).to_le_bytes();
            }
        }
        Ok(Loaded {
            values: self.values.read_all_bytes()?,
            scales: self.scales.read_all()?.flatten_all()?.to_vec1()?,
            zeros,
        })
    }

    /// Where a weight's value lies among the nibbles.
    fn place(&self, output: usize, input: usize) -> usize {
        match self.settings.library {
            Library::Awq => input * self.num_outputs + output / WORD * WORD + AWQ_PLACES[output % WORD],
            Library::Gptq { .. } => (input / WORD * self.num_outputs + output) * WORD + input % WORD,
            Library::CompressedTensors => output * self.num_inputs + input,
        }
    }

    /// Where a group's scale lies, and its zero among the nibbles.
    fn group_places(&self, output: usize, group: usize) -> (usize, usize) {
        let (by_group, num_groups) =
            (group * self.num_outputs + output, self.num_inputs.div_ceil(self.group_size));
        match self.settings.library {
            Library::Awq => (by_group, self.place(output, group)),
            Library::Gptq { .. } => (by_group, group * self.num_outputs.next_multiple_of(WORD) + output),
            Library::CompressedTensors => {
                (output * num_groups + group, (output / WORD * num_groups + group) * WORD + output % WORD)
            }
        }
    }

    fn repack(&self, loaded: &Loaded, rows: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for output in rows {
            for first in (0..self.num_inputs).step_by(BLOCK) {
                let (of_scale, of_zero) = self.group_places(output, first / self.group_size);
                let (scale, zero) = (
                    loaded.scales[of_scale],
                    loaded.zeros.as_ref().map_or(MIDDLE, |zeros| nibble(zeros, of_zero)),
                );
                bytes.extend(f16::from_f32(scale).to_le_bytes());
                if !self.settings.is_symmetric {
                    bytes.extend(f16::from_f32(-scale * f32::from(zero)).to_le_bytes());
                } else if zero != MIDDLE {
                    bail!(
                        "{} has a zero of {zero}, although quantization_config calls it symmetric",
                        self.name
                    );
                }
                let value = |at: usize| nibble(&loaded.values, self.place(output, first + at));
                bytes.extend((0..BLOCK / 2).map(|at| value(at) | value(at + BLOCK / 2) << 4));
            }
        }
        Ok(bytes)
    }
}
