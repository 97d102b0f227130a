//! Recurrent states, and the gated delta rule that moves them on.

use candle_core::{DType, Result, Tensor, bail};

use crate::{
    Array, Backend, RmsNorm, StagedBatch, cpu,
    spec::{CONVOLUTION_WIDTH, DeltaHeads, DeltaWeights, Precision, StateChange, StateCounts},
};

/// One layer's small weights.
pub struct DeltaRule {
    heads: DeltaHeads,
    convolution: Array,
    decay: Array,
}

impl DeltaRule {
    /// `convolution` is `[channels, CONVOLUTION_WIDTH]`, and the others `[value heads]`. A head's decay is
    /// `exp(rate * softplus(step + bias))`, so the rates are negative.
    pub fn new(
        backend: &Backend,
        heads: DeltaHeads,
        convolution: &Tensor,
        rates: &Tensor,
        biases: &Tensor,
    ) -> Result<Self> {
        let convolution = convolution.reshape((heads.num_channels(), CONVOLUTION_WIDTH))?.t()?;
        let decay = Tensor::stack(&[rates, biases], 0)?.reshape((2, heads.num_value))?;
        let upload = |tensor| Array::upload(backend, tensor, DType::F32);
        Ok(Self { heads, convolution: upload(&convolution)?, decay: upload(&decay)? })
    }

    /// As the kernels of the device read it whose arrays `place` gives.
    fn on<'a, A>(
        &'a self,
        place: impl Fn(&Array) -> Result<&A>,
        norm: Option<&'a RmsNorm>,
    ) -> Result<DeltaWeights<'a, A>> {
        let norm = norm.map(|norm| norm.on(&place)).transpose()?;
        Ok(DeltaWeights { convolution: place(&self.convolution)?, decay: place(&self.decay)?, norm })
    }
}

/// The states of all a model's recurrent layers: a slot for each running sequence, and snapshots in the host's memory.
pub struct StateStore {
    heads: DeltaHeads,
    num_layers: usize,
    counts: StateCounts,
    store: Store,
}

enum Store {
    Cpu(cpu::HostStates),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::CardStates),
}

impl StateStore {
    /// On the CPU, a state's memory is first touched when it is written.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(
        backend: &Backend,
        precision: Precision,
        heads: DeltaHeads,
        num_layers: usize,
        counts: StateCounts,
    ) -> Result<Self> {
        heads.check()?;
        let with = |store| Self { heads, num_layers, counts, store };
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            return Ok(with(Store::Cuda(crate::cuda::CardStates::new(
                gpu,
                precision.dtype,
                heads,
                num_layers,
                counts,
            )?)));
        }
        Ok(with(Store::Cpu(cpu::HostStates::new(&backend.cpu, heads, num_layers, counts)?)))
    }

    /// On a GPU it is queued, in order with the steps.
    pub fn change(&mut self, change: StateChange) -> Result<()> {
        let is_slot = |slot: u32| (slot as usize) < self.counts.num_slots;
        let is_snapshot = |snapshot: u32| (snapshot as usize) < self.counts.num_snapshots;
        let exists = match change {
            StateChange::Save { slot, snapshot } | StateChange::Restore { snapshot, slot } => {
                is_slot(slot) && is_snapshot(snapshot)
            }
            StateChange::WipeSlot(slot) => is_slot(slot),
            StateChange::WipeSnapshot(snapshot) => is_snapshot(snapshot),
        };
        if !exists {
            bail!("{change:?} lies outside {:?}", self.counts);
        }
        match &mut self.store {
            Store::Cpu(states) => states.change(change),
            #[cfg(feature = "cuda")]
            Store::Cuda(states) => states.change(change)?,
        }
        Ok(())
    }

    /// Takes the batch's rows through one layer's states: `[rows, input width]` → `[rows, output width]`, both
    /// activations. Without a `norm` the outputs are neither normalised nor gated.
    pub fn advance(
        &mut self,
        layer: usize,
        input: &Array,
        rule: &DeltaRule,
        norm: Option<&RmsNorm>,
        batch: &StagedBatch,
    ) -> Result<Array> {
        if layer >= self.num_layers || rule.heads != self.heads {
            bail!("{} layers of {:?} have no layer {layer} of {:?}", self.num_layers, self.heads, rule.heads);
        }
        match &mut self.store {
            Store::Cpu(states) => {
                let weights = rule.on(Array::on_host, norm)?;
                states.advance(layer, input.on_host()?, weights, &batch.host.sequences).map(Array::from)
            }
            #[cfg(feature = "cuda")]
            Store::Cuda(states) => {
                let weights = rule.on(Array::on_card, norm)?;
                states.advance(layer, input.on_card()?, weights, batch.on_gpu()?).map(Array::from)
            }
        }
    }
}
