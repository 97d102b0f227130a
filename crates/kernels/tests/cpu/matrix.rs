use candle_core::{DType, Device, Tensor};
use pavio_kernels::{
    BLOCK_FORMATS, Backend, Batch, BlockFormat, Matrix, Part, Rows, check::blocks_like, cpu::Isa, dequantize,
    quantize, reference,
};

use crate::{assert_close, backends, project, random, staged, values};

#[derive(Clone, Copy, Debug)]
enum Format {
    Floats(DType),
    Blocks(BlockFormat),
}

fn formats() -> impl Iterator<Item = Format> {
    [DType::F32, DType::F16, DType::BF16]
        .map(Format::Floats)
        .into_iter()
        .chain(BLOCK_FORMATS.map(Format::Blocks))
}

impl Format {
    fn load(self, backend: &Backend, weight: &Tensor) -> Matrix {
        let (num_rows, num_columns) = weight.dims2().unwrap();
        let read = |rows: std::ops::Range<usize>| weight.narrow(0, rows.start, rows.len());
        let stack = |dtype, rows: Rows| {
            Matrix::stack(backend, dtype, num_columns, &[Part { num_rows, rows }]).unwrap()
        };
        match self {
            Self::Floats(dtype) => stack(dtype, Rows::Floats(&read)),
            Self::Blocks(format) => {
                let bytes = blocks_like(format, weight).unwrap();
                let row_bytes = bytes.len() / num_rows;
                stack(
                    DType::F32,
                    Rows::Blocks(format, &|rows| {
                        Ok(bytes[rows.start * row_bytes..rows.end * row_bytes].into())
                    }),
                )
            }
        }
    }

    /// The weights after conversion: candle's own, for the formats that it has.
    fn round(self, weight: &Tensor) -> Tensor {
        match self {
            Self::Floats(dtype) => weight.to_dtype(dtype).unwrap().to_dtype(DType::F32).unwrap(),
            Self::Blocks(format) => {
                dequantize(format, &blocks_like(format, weight).unwrap(), weight.dims()[1]).unwrap()
            }
        }
    }

    /// The activations as a product of this format takes them.
    fn round_inputs(self, isa: Isa, x: &Tensor) -> Tensor {
        match self {
            Self::Floats(DType::BF16) if isa.rounds_to_bf16() => self.round(x),
            Self::Floats(_) => x.clone(),
            Self::Blocks(format) => {
                let fills_bytes =
                    matches!(format, BlockFormat::Q8_0 | BlockFormat::IQ4_NL | BlockFormat::IQ4_XS);
                let bounds_pairs = fills_bytes && isa.sums_pairs_in_16_bits();
                let rounded = values(x)
                    .chunks(32)
                    .flat_map(|block| {
                        let pairs = block.chunks(2).filter(|_| bounds_pairs);
                        let steps = pairs
                            .map(|pair| (pair[0] + pair[1]) / 128.0)
                            .chain(block.iter().map(|x| x / 127.0));
                        let scale = steps.fold(0.0, |most, step| step.abs().max(most));
                        block.iter().map(move |&x| {
                            (f64::from(x) * f64::from(1.0 / scale)).round_ties_even() as f32 * scale
                        })
                    })
                    .collect();
                Tensor::from_vec(rounded, x.shape(), &Device::Cpu).unwrap()
            }
        }
    }

    fn divides(self, num_columns: usize) -> bool {
        !matches!(self, Self::Blocks(format) if !num_columns.is_multiple_of(format.block_size()))
    }
}

#[test]
fn products_match_the_reference_for_every_format_and_tile_shape() {
    for (isa, backend) in Isa::available().into_iter().zip(backends()) {
        for format in formats() {
            for shape in
                [[1, 32], [64, 96], [70, 50], [75, 1280]].into_iter().filter(|shape| format.divides(shape[1]))
            {
                let weight = random(1, &shape);
                let (matrix, rounded) = (format.load(&backend, &weight), format.round(&weight));
                for num_rows in [1, 2, 3, 4, 5, 6, 7, 13, 101] {
                    let x = random(num_rows as u64, &[num_rows, shape[1]]);
                    let expected = reference::project(&format.round_inputs(isa, &x), &rounded).unwrap();
                    let case = format!("{backend}, {format:?}, {num_rows} rows by {shape:?}");
                    assert_close(&project(&matrix, &x), &expected, 1e-5, &case);
                }
            }
        }
    }
}

#[test]
fn the_largest_bytes_do_not_saturate() {
    let ones = Tensor::ones((2, 32), DType::F32, &Device::Cpu).unwrap();
    let x = Tensor::cat(&[&ones, &ones.neg().unwrap()], 0).unwrap();
    // Scales of 1, with every value -128 in one row and 127 in the other.
    let bytes = [0x80, 0x7f].map(|value| [&[0x00, 0x3c][..], &[value; 32]].concat()).concat();
    let expected = Tensor::new(
        &[[-4096_f32, 4064.0], [-4096.0, 4064.0], [4096.0, -4064.0], [4096.0, -4064.0]],
        &Device::Cpu,
    );
    for backend in backends() {
        let part = Part { num_rows: 2, rows: Rows::Blocks(BlockFormat::Q8_0, &|_| Ok(bytes.clone())) };
        let matrix = Matrix::stack(&backend, DType::F32, 32, &[part]).unwrap();
        assert_close(&project(&matrix, &x), expected.as_ref().unwrap(), 1e-6, &backend.to_string());
    }
}

#[test]
fn a_row_gets_the_same_bits_alone_and_in_a_batch() {
    for backend in backends() {
        for format in formats() {
            let (matrix, x) = (format.load(&backend, &random(2, &[40, 1280])), random(3, &[11, 1280]));
            let alone = project(&matrix, &x.narrow(0, 7, 1).unwrap());
            assert_eq!(
                values(&alone),
                values(&project(&matrix, &x).get(7).unwrap()),
                "{backend}, {format:?}"
            );
        }
    }
}

#[test]
fn embedding_gives_the_stored_rows() {
    let (tokens, mut batch) = ([69, 0, 17, 17, 64], Batch::default());
    batch.push(&tokens, 0, &[[0]], 1);
    for backend in backends() {
        for format in formats() {
            let weight = random(4, &[70, 512]);
            let matrix = format.load(&backend, &weight);
            let expected = reference::embed(&format.round(&weight), &tokens).unwrap();
            let got = staged(&backend, &batch, |batch| matrix.embed(batch, 70).unwrap());
            assert_eq!(values(&got), values(&expected), "{backend}, {format:?}");
        }
    }
}

#[test]
fn parts_of_different_formats_stack_with_a_bias() {
    let (backend, x, bias) = (backends().next().unwrap(), random(1, &[5, 256]), random(2, &[120]));
    let weights = [40, 10, 50, 20].map(|num_rows| random(num_rows as u64, &[num_rows, 256]));
    let read = |part: usize, rows: std::ops::Range<usize>| weights[part].narrow(0, rows.start, rows.len());
    let (q4k, q6k) = (BlockFormat::Q4K, BlockFormat::Q6K);
    let parts = [
        Part { num_rows: 40, rows: Rows::Blocks(q4k, &|rows| quantize(q4k, &read(0, rows)?)) },
        Part { num_rows: 10, rows: Rows::Blocks(q4k, &|rows| quantize(q4k, &read(1, rows)?)) },
        Part { num_rows: 50, rows: Rows::Floats(&|rows| read(2, rows)) },
        Part { num_rows: 20, rows: Rows::Blocks(q6k, &|rows| quantize(q6k, &read(3, rows)?)) },
    ];
    let matrix =
        Matrix::stack(&backend, DType::F32, 256, &parts).unwrap().with_bias(&backend, &bias).unwrap();
    let formats = [Format::Blocks(q4k), Format::Blocks(q4k), Format::Floats(DType::F32), Format::Blocks(q6k)];
    let apart: Vec<_> = formats
        .iter()
        .zip(&weights)
        .map(|(format, weight)| project(&format.load(&backend, weight), &x))
        .collect();
    let expected = Tensor::cat(&apart, 1).unwrap().broadcast_add(&bias).unwrap();
    assert_eq!(values(&project(&matrix, &x)), values(&expected));
}

#[test]
fn a_failed_read_fails_the_load() {
    let read = |rows: std::ops::Range<usize>| match rows.start {
        128 => candle_core::bail!("disk error"),
        _ => Ok(random(5, &[rows.len(), 32])),
    };
    let part = Part { num_rows: 300, rows: Rows::Floats(&read) };
    let error = Matrix::stack(&backends().next().unwrap(), DType::F32, 32, &[part]).err().unwrap();
    assert!(error.to_string().contains("disk error"));
}
