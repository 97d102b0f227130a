//! Launches the kernels of `kernels/pointwise.cu`.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};
use cudarc::driver::DeviceRepr;

use super::{
    CardArray, Gpu,
    array::View,
    gpu::{Address, Grid, WARP},
    memory::Purpose,
};
use crate::spec::{Activation, GateKind, Gates, Norm};

/// The elements that a thread moves at a time.
const VECTOR: usize = 8;
const THREADS: usize = 4 * WARP;

/// Several blocks a row, so that even one row keeps many multiprocessors busy.
pub(super) fn spread(num_rows: usize, width: usize) -> Grid {
    Grid { blocks: (num_rows, width.div_ceil(THREADS * VECTOR)), num_threads: THREADS, shared_bytes: 0 }
}

/// Adds `delta` to some columns of `x` and multiplies them by its factor, and normalises each run of the norm's width into the same columns of `output`.
/// `x` is `f32`, or has the format of `output`, which `delta` has too.
pub(crate) fn add_rms_norm(
    norm: Norm<CardArray>,
    x: &CardArray,
    delta: Option<(&CardArray, f32)>,
    columns: Range<usize>,
    output: &CardArray,
) -> Result<()> {
    let (dims, dtype, weight) = ((output.num_rows, output.width), output.dtype, norm.weight);
    let (name, x_dtype) = if x.dtype == dtype { ("rms_norm", dtype) } else { ("add_rms_norm", DType::F32) };
    let width = weight.width;
    if !columns.start.is_multiple_of(width)
        || !columns.len().is_multiple_of(width)
        || !x.width.is_multiple_of(width)
    {
        bail!("a norm of width {width} does not divide columns {columns:?} of {}", x.width);
    }
    let start = |array: &CardArray, dtype| {
        array.operand(dims, dtype)?;
        Result::Ok(array.view().columns(columns.clone())?.address)
    };
    let (from, to) = (start(x, x_dtype)?, start(output, dtype)?);
    let (delta, factor) =
        (delta.map_or(Ok(0), |(delta, _)| start(delta, dtype))?, delta.map_or(1.0, |(_, factor)| factor));
    let num_threads = width.div_ceil(VECTOR).next_multiple_of(WARP).min(512);
    let grid = Grid { blocks: (x.num_rows, columns.len() / width), num_threads, shared_bytes: 0 };
    let (weight, width, stride) = (weight.operand((1, width), DType::F32)?, width as u32, x.width as u32);
    // SAFETY: the operands' shapes were checked.
    unsafe {
        x.gpu().launch(name, dtype, grid, &[&from, &delta, &factor, &weight, &to, &width, &stride, &norm.eps])
    }
}

/// `Gate` in `kernels/common.cuh`.
pub(super) fn gate_code(gate: Option<Activation>) -> u32 {
    match gate {
        None => 0,
        Some(Activation::Silu) => 1,
        Some(Activation::GeluTanh) => 2,
        Some(Activation::ClampedSwiglu) => 3,
    }
}

/// `output` is whole rows.
pub(crate) fn gate_into(activation: Activation, gate_up: &CardArray, output: View) -> Result<()> {
    let View { num_rows, width, dtype, stride, .. } = output;
    let from = gate_up.operand((num_rows, width + stride), dtype)?;
    if stride != width {
        bail!("a gate cannot write {width} columns of {stride}");
    }
    let (grid, gate) = (spread(num_rows, width), gate_code(Some(activation)));
    // SAFETY: the shapes were checked.
    unsafe { gate_up.gpu().launch("gated", dtype, grid, &[&from, &output.address, &(width as u32), &gate]) }
}

/// # Safety
/// `gates` have been [checked](Gates::check) against both.
pub(crate) unsafe fn apply_gates(x: &CardArray, source: &CardArray, gates: Gates) -> Result<CardArray> {
    let CardArray { num_rows, width, dtype, .. } = *x;
    source.operand((num_rows, source.width), dtype)?;
    let first_gate = source.view().columns(gates.first_column..source.width)?.address;
    let output = x.sibling(num_rows, width, dtype)?;
    let [width, source_width, run_len, stride] =
        [width, source.width, gates.run_len, gates.stride].map(|it| it as u32);
    let grid = Grid { blocks: (num_rows, x.width.div_ceil(THREADS)), num_threads: THREADS, shared_bytes: 0 };
    let (activation, is_reversed) = match gates.kind {
        GateKind::Sigmoid => (None, 0_u32),
        GateKind::Activated(activation) => (Some(activation), 0),
        GateKind::Reversed(activation) => (Some(activation), 1),
    };
    let (from, to, gate) = (x.address(), output.address(), gate_code(activation));
    // SAFETY: as the caller promises.
    unsafe {
        x.gpu().launch(
            "apply_gates",
            dtype,
            grid,
            &[&from, &first_gate, &to, &width, &source_width, &run_len, &stride, &gate, &is_reversed],
        )
    }?;
    Ok(output)
}

pub(crate) fn soft_cap(logits: &CardArray, cap: f32) -> Result<()> {
    let (address, width) =
        (logits.operand((logits.num_rows, logits.width), DType::F32)?, logits.width as u32);
    // SAFETY: the shape is the array's own.
    unsafe {
        logits.gpu().launch(
            "soft_cap",
            DType::F32,
            spread(logits.num_rows, logits.width),
            &[&address, &width, &cap],
        )
    }
}

/// `RowCopy` in the kernel.
#[repr(C)]
struct RowCopy {
    source: Address,
    indices: Address,
    output: Address,
    gains: Address,
    offsets: Address,
    factor: f32,
    last_row: u32,
    source_stride: u32,
    output_stride: u32,
    width: u32,
    terms_stride: u32,
    alignment: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for RowCopy {}

/// What a copy does to each number: `x * factor * gain + offset`. Gains and offsets are `f32`, with one row for all or
/// one for each.
#[derive(Clone, Copy)]
struct Terms<'a> {
    factor: f32,
    gains: Option<&'a CardArray>,
    offsets: Option<&'a CardArray>,
}

const UNCHANGED: Terms = Terms { factor: 1.0, gains: None, offsets: None };

/// # Safety
/// `indices` has one for each row of `output`, or is 0.
unsafe fn copy_rows(gpu: &Gpu, source: View, indices: Address, terms: Terms, output: View) -> Result<()> {
    let has_rows = if indices == 0 { source.num_rows == output.num_rows } else { source.num_rows > 0 };
    let (name, dtype) = match (source.dtype, output.dtype) {
        _ if source.width != output.width || !has_rows => bail!("cannot copy {source:?} to {output:?}"),
        (from, to) if from == to => ("copy_rows", from),
        (from, DType::F32) => ("copy_rows_to_f32", from),
        (DType::F32, to) => ("copy_rows_from_f32", to),
        (from, to) => bail!("cannot copy {from:?} to {to:?}"),
    };
    let is_per_row = terms.offsets.is_some_and(|offsets| offsets.num_rows > 1);
    let terms_dims = (if is_per_row { output.num_rows } else { 1 }, output.width);
    let address = |terms: Option<&CardArray>| terms.map_or(Ok(0), |it| it.operand(terms_dims, DType::F32));
    let copy = RowCopy {
        source: source.address,
        indices,
        output: output.address,
        gains: address(terms.gains)?,
        offsets: address(terms.offsets)?,
        factor: terms.factor,
        last_row: source.num_rows.saturating_sub(1) as u32,
        source_stride: source.stride as u32,
        output_stride: output.stride as u32,
        width: output.width as u32,
        terms_stride: if is_per_row { output.width as u32 } else { 0 },
        alignment: (source.alignment() | output.alignment()) as u32,
    };
    // SAFETY: the shapes were checked, and the caller vouches for the indices.
    unsafe { gpu.launch(name, dtype, spread(output.num_rows, output.width), &[&copy]) }
}

fn change_in_place(gpu: &Gpu, view: View, terms: Terms) -> Result<()> {
    // SAFETY: there are no indices.
    unsafe { copy_rows(gpu, view, 0, terms, view) }
}

/// Copies the rows of `source` that `indices` names. An index past the last row takes that.
///
/// # Safety
/// There is an index for each row of `output`.
pub(super) unsafe fn gather(source: &CardArray, indices: Address, output: &CardArray) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { copy_rows(source.gpu(), source.view(), indices, UNCHANGED, output.view()) }
}

pub(crate) fn convert(source: &CardArray, dtype: DType) -> Result<CardArray> {
    let output = source.sibling(source.num_rows, source.width, dtype)?;
    // SAFETY: there are no indices.
    unsafe { copy_rows(source.gpu(), source.view(), 0, UNCHANGED, output.view()) }?;
    Ok(output)
}

pub(crate) fn side_by_side(left: &CardArray, right: &CardArray) -> Result<CardArray> {
    right.operand((left.num_rows, right.width), left.dtype)?;
    let both = left.sibling(left.num_rows, left.width + right.width, left.dtype)?;
    for (part, columns) in [(left, 0..left.width), (right, left.width..both.width)] {
        // SAFETY: there are no indices.
        unsafe { copy_rows(left.gpu(), part.view(), 0, UNCHANGED, both.view().columns(columns)?) }?;
    }
    Ok(both)
}

pub(crate) fn scale(array: &CardArray, factor: f32) -> Result<()> {
    change_in_place(array.gpu(), array.view(), Terms { factor, ..UNCHANGED })
}

pub(crate) fn add_to_columns(columns: View, offsets: &CardArray) -> Result<()> {
    change_in_place(offsets.gpu(), columns, Terms { offsets: Some(offsets), ..UNCHANGED })
}

pub(crate) fn multiply_add(array: &CardArray, gains: &Tensor, offsets: &Tensor) -> Result<()> {
    let num_rows = array.num_rows;
    let both = array.temporary(Purpose::Scratch, (2 * num_rows, array.width), DType::F32)?;
    both.write(&Tensor::cat(&[gains, offsets], 0)?)?;
    let (gains, offsets) = (both.rows(0..num_rows)?, both.rows(num_rows..2 * num_rows)?);
    change_in_place(
        array.gpu(),
        array.view(),
        Terms { factor: 1.0, gains: Some(&gains), offsets: Some(&offsets) },
    )
}

/// # Safety
/// `rows` are `f32`. If `columns` is not 0, it names `count` of theirs, and `values` has as many for each row.
unsafe fn launch_set_columns(
    gpu: &Gpu,
    rows: View,
    columns: Address,
    values: Address,
    count: usize,
) -> Result<()> {
    let grid =
        Grid { blocks: (rows.num_rows, count.div_ceil(THREADS)), num_threads: THREADS, shared_bytes: 0 };
    let (stride, count) = (rows.stride as u32, count as u32);
    // SAFETY: as the caller promises.
    unsafe {
        gpu.launch("set_columns", rows.dtype, grid, &[&rows.address, &stride, &columns, &values, &count])
    }
}

pub(crate) fn forbid_from(logits: &CardArray, first_token: usize) -> Result<()> {
    let forbidden = logits.view().columns(first_token..logits.width)?;
    // SAFETY: those are its own columns, and there is no kernel for another format.
    unsafe { launch_set_columns(logits.gpu(), forbidden, 0, 0, forbidden.width) }
}

/// # Safety
/// `columns` are columns of `logits`.
pub(crate) unsafe fn set_columns(logits: &CardArray, columns: &CardArray, values: &CardArray) -> Result<()> {
    let count = columns.width;
    let columns = columns.operand((1, count), DType::U32)?;
    let values = values.operand((logits.num_rows, count), DType::F32)?;
    // SAFETY: the shapes were checked, and the caller vouches for the columns.
    unsafe { launch_set_columns(logits.gpu(), logits.view(), columns, values, count) }
}
