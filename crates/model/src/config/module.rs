//! One weight of a model, and the part that it plays.

use pavio_kernels::{BlockFormat, Precision, Quantization};

/// How the names of a draft head's tensors begin.
pub const DRAFT_HEAD: &str = "mtp.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    AttentionNorm,
    Qkv,
    QueryNorm,
    KeyNorm,
    Sinks,
    /// These four are the gated delta rule's, whose matrices have the roles of attention's.
    Convolution,
    DecayRate,
    StepBias,
    DeltaNorm,
    AttentionOutput,
    PostAttentionNorm,
    MlpNorm,
    GateUp,
    Down,
    Router,
    /// These two have the expert.
    ExpertGateUp(usize),
    ExpertDown(usize),
    /// These five are for experts beside an MLP.
    RouterNorm,
    ExpertScales,
    DenseOutputNorm,
    ExpertsNorm,
    ExpertsOutputNorm,
    PostMlpNorm,
    /// These three take a layer's slice of the second embedding, which the next three make.
    LayerInputGate,
    LayerInputOutput,
    LayerInputNorm,
    LayerEmbedding,
    LayerProjection,
    LayerProjectionNorm,
    LayerScalar,
    FinalNorm,
    Head,
    /// These four are a draft head's, around its layer.
    DraftEmbeddingNorm,
    DraftHiddenNorm,
    DraftProjection,
    DraftNorm,
}

/// One matrix or norm of the decoder: its layer (0 outside the layers) and its role.
pub type Slot = (usize, Role);

#[derive(Clone, Debug)]
pub struct Module {
    pub name: String,
    pub slot: Slot,
    /// Modules that read the same input are stacked, so that one product serves all. This one's first row there.
    pub first_output: usize,
    /// `[outputs, inputs]`, if it is a matrix.
    pub shape: Vec<usize>,
    pub has_bias: bool,
}

impl Module {
    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2
    }

    /// Whether it is a tensor by itself, and not the weight of a module.
    fn is_parameter(&self) -> bool {
        use Role::{DecayRate, ExpertScales, LayerScalar, RouterNorm, Sinks, StepBias};
        matches!(self.slot.1, DecayRate | StepBias | Sinks | RouterNorm | ExpertScales | LayerScalar)
    }

    /// Whether an adapter may change it.
    pub fn is_adaptable(&self) -> bool {
        !self.is_parameter()
            && !self.is_of_draft_head()
            && !matches!(self.slot.1, Role::Convolution | Role::LayerEmbedding)
    }

    /// Whether it has a row for each token.
    pub fn is_table(&self) -> bool {
        matches!(self.slot.1, Role::Embedding | Role::LayerEmbedding | Role::Head)
    }

    pub fn is_of_draft_head(&self) -> bool {
        self.name.starts_with(DRAFT_HEAD)
    }

    pub fn is_expert(&self) -> bool {
        matches!(self.slot.1, Role::ExpertGateUp(_) | Role::ExpertDown(_))
    }

    pub fn weight(&self) -> String {
        if self.is_parameter() { self.name.clone() } else { format!("{}.weight", self.name) }
    }

    pub fn bias(&self) -> Option<String> {
        self.has_bias.then(|| format!("{}.bias", self.name))
    }

    /// The blocks that `precision` converts it to. The tables keep more bits, since they lose the most from few.
    /// A router is small and its errors change which experts run, so it stays as it is.
    pub fn block_format(&self, precision: Precision) -> Option<BlockFormat> {
        let [_, num_inputs] = self.shape[..] else { return None };
        let format = precision.block_format(num_inputs).filter(|_| self.slot.1 != Role::Router)?;
        Some(match (precision.quantization, format) {
            (Some(Quantization::Q4K), BlockFormat::Q4K) if self.is_table() => BlockFormat::Q6K,
            _ if self.is_table() => BlockFormat::Q8_0,
            _ => format,
        })
    }
}
