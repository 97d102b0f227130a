//! A layer's mixture of experts.

use candle_core::{DType, Result, Tensor, bail};

use crate::{
    Array, Backend, Updates,
    cpu::{self, Choices, PackedMatrix},
    low_rank::LowRank,
    spec::{Mixture, Part, Routing, Segment},
};

/// Immutable. Each expert is `down(activation(gate(x)) * up(x))`.
pub struct Experts {
    backend: Backend,
    mixture: Mixture,
    hidden_size: usize,
    form: Form,
    /// `f32` `[experts, outputs]`, of `gate | up` and of `down`.
    biases: [Option<Array>; 2],
    /// `f32` `[experts]`.
    scales: Option<Array>,
}

enum Form {
    Packed {
        gate_up: PackedMatrix,
        down: PackedMatrix,
    },
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::DeviceExperts),
}

/// What one expert is loaded from.
pub struct ExpertParts<'a> {
    /// `[gate | up, hidden size]`
    pub gate_up: Vec<Part<'a>>,
    /// `[hidden size, width]`
    pub down: Vec<Part<'a>>,
}

/// The segments of each expert's matrix of that shape. They are alike, so that one kernel takes all experts.
fn split_alike<'a>(
    matrices: impl Iterator<Item = &'a Vec<Part<'a>>>,
    (num_outputs, num_inputs): (usize, usize),
) -> Result<Vec<Vec<Segment<'a>>>> {
    let matrices = matrices.map(|parts| Segment::split(parts, num_inputs)).collect::<Result<Vec<_>>>()?;
    let layout =
        |segments: &[Segment]| Vec::from_iter(segments.iter().map(|it| (it.num_rows(), it.format())));
    let first = layout(&matrices[0]);
    if matrices.iter().any(|segments| layout(segments) != first) {
        bail!("the experts of a layer must share their shapes and formats");
    }
    let num_rows: usize = first.iter().map(|(num_rows, _)| num_rows).sum();
    if num_rows != num_outputs || num_inputs == 0 || !num_inputs.is_multiple_of(2) {
        bail!("an expert needs {num_outputs} rows of an even width, and has {num_rows} of {num_inputs}");
    }
    Ok(matrices)
}

impl Experts {
    /// Floats are held as `dtype`.
    pub fn load(
        backend: &Backend,
        dtype: DType,
        mixture: Mixture,
        hidden_size: usize,
        experts: &[ExpertParts],
    ) -> Result<Self> {
        mixture.routing.check()?;
        if experts.len() != mixture.routing.num_experts {
            bail!("a mixture of {} experts got {}", mixture.routing.num_experts, experts.len());
        }
        let gate_up = split_alike(experts.iter().map(|it| &it.gate_up), (2 * mixture.width, hidden_size))?;
        let down = split_alike(experts.iter().map(|it| &it.down), (hidden_size, mixture.width))?;
        let loaded = |form| Self {
            backend: backend.clone(),
            mixture,
            hidden_size,
            form,
            biases: [None, None],
            scales: None,
        };
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            let experts = crate::cuda::DeviceExperts::load(gpu, dtype, mixture, &gate_up, &down)?;
            return Ok(loaded(Form::Cuda(experts)));
        }
        let pack = |matrices| PackedMatrix::load(&backend.cpu, dtype, matrices);
        Ok(loaded(Form::Packed { gate_up: pack(&gate_up)?, down: pack(&down)? }))
    }

    /// Both have every expert's, end to end. No adapter may then scale their products.
    pub fn with_biases(self, gate_up: &Tensor, down: &Tensor) -> Result<Self> {
        let upload = |all: &Tensor, width| {
            Array::upload(&self.backend, &all.reshape((self.mixture.routing.num_experts, width))?, DType::F32)
                .map(Some)
        };
        Ok(Self {
            biases: [upload(gate_up, 2 * self.mixture.width)?, upload(down, self.hidden_size)?],
            ..self
        })
    }

    /// Multiplies each expert's weight in the sum.
    pub fn with_scales(self, scales: &Tensor) -> Result<Self> {
        let scales =
            Array::upload(&self.backend, &scales.reshape(self.mixture.routing.num_experts)?, DType::F32)?;
        Ok(Self { scales: Some(scales), ..self })
    }

    /// The weighted sum of the experts that the `f32` `[rows, logits]` `logits` choose for each row of `x`, and of
    /// `shared`, the result of a shared expert. Those and the sum are activations, `[rows, hidden size]`.
    ///
    /// `updates` has the number of the first expert's `gate | up`. Those of the others follow it, and then each `down`.
    pub fn forward(
        &self,
        x: &Array,
        logits: &Array,
        shared: Option<&Array>,
        updates: Updates,
    ) -> Result<Array> {
        let (num_rows, routing @ Routing { num_experts, has_shared, .. }) =
            (x.dims().0, self.mixture.routing);
        let shared_fits = shared.map(Array::dims) == has_shared.then_some(x.dims());
        if x.dims().1 != self.hidden_size || logits.dims() != (num_rows, routing.num_logits()) || !shared_fits
        {
            bail!("{routing:?} got rows of {:?} and logits of {:?}", x.dims(), logits.dims());
        }
        let down_updates = updates.later(num_experts);
        let [gate_up_biases, down_biases] = self.biases.each_ref().map(Option::as_ref);
        match &self.form {
            Form::Packed { gate_up, down } => {
                let (cpu, scales) =
                    (&self.backend.cpu, self.scales.as_ref().map(Array::on_host).transpose()?);
                let choices = Choices::new(routing, logits.on_host()?, scales)?;
                let pairs = choices.gather(cpu, x.on_host()?)?;
                let gates_and_ups = project(gate_up, gate_up_biases, &pairs, &choices, updates)?;
                let inner = cpu::gated(cpu, self.mixture.activation, &gates_and_ups)?;
                let results = project(down, down_biases, &inner, &choices, down_updates)?;
                choices.combine(cpu, &results, shared.map(Array::on_host).transpose()?).map(Array::from)
            }
            #[cfg(feature = "cuda")]
            Form::Cuda(experts) => {
                let [shared, scales, gate_up_biases, down_biases] =
                    [shared, self.scales.as_ref(), gate_up_biases, down_biases]
                        .map(|array| array.map(Array::on_card).transpose());
                let additions =
                    [(updates.on_card()?, gate_up_biases?), (down_updates.on_card()?, down_biases?)];
                experts.forward(x.on_card()?, logits.on_card()?, scales?, shared?, additions).map(Array::from)
            }
        }
    }
}

/// Multiplies each of the choices' pairs by its expert's matrix.
fn project(
    matrices: &PackedMatrix,
    biases: Option<&Array>,
    pairs: &Tensor,
    choices: &Choices,
    updates: Updates,
) -> Result<Tensor> {
    let mut changes = Vec::new();
    for (expert, own_pairs) in choices.groups() {
        for (rows, change) in updates.later(*expert).ranges(choices.num_rows(), matrices.shape())? {
            let LowRank::Packed(change) = change else { bail!("an expert's inputs are even in number") };
            changes.push((choices.pairs_of_rows(own_pairs.clone(), rows), change));
        }
    }
    matrices.project_groups(pairs, choices.groups(), &changes, biases.map(Array::on_host).transpose()?)
}
