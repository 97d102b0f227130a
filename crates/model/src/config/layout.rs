//! The modules that a configuration implies, under transformers' names. Loading, checking, planning, quantizing and
//! adapters all work from this one list.

use pavio_kernels::{BlockFormat, CONVOLUTION_WIDTH, DeltaHeads, Mixture, Precision, Quantization};

use super::{FeedForwardConfig, LayerConfig, MixerConfig, ModelConfig};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    AttentionNorm,
    Qkv,
    QueryNorm,
    KeyNorm,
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
    PostMlpNorm,
    FinalNorm,
    Head,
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

    /// Whether an adapter may change it, as it may any matrix or norm.
    pub fn is_adaptable(&self) -> bool {
        !matches!(self.slot.1, Role::Convolution | Role::DecayRate | Role::StepBias)
    }

    /// Whether it has a row for each token.
    pub fn is_table(&self) -> bool {
        matches!(self.slot.1, Role::Embedding | Role::Head)
    }

    pub fn is_expert(&self) -> bool {
        matches!(self.slot.1, Role::ExpertGateUp(_) | Role::ExpertDown(_))
    }

    pub fn weight(&self) -> String {
        match self.slot.1 {
            Role::DecayRate | Role::StepBias => self.name.clone(),
            _ => format!("{}.weight", self.name),
        }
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

impl ModelConfig {
    /// Every module that has weights of its own, so not a tied head.
    pub(crate) fn modules(&self) -> Vec<Module> {
        let hidden = self.hidden_size;
        let mut modules = vec![outer("model.embed_tokens", Role::Embedding, vec![self.vocab_size, hidden])];
        for (index, layer) in self.layers.iter().enumerate() {
            for LayerModule { name, role, shape, has_bias } in self.modules_of(layer) {
                let (name, slot) = (format!("model.layers.{index}.{name}"), (index, role));
                let above = modules.last().filter(|last| last.slot == slot);
                let first_output = above.map_or(0, |above| above.first_output + above.shape[0]);
                modules.push(Module { name, slot, first_output, shape, has_bias });
            }
        }
        modules.push(outer("model.norm", Role::FinalNorm, vec![hidden]));
        modules.extend((!self.has_tied_embeddings).then(|| self.head()));
        modules
    }

    fn modules_of(&self, layer: &LayerConfig) -> Vec<LayerModule> {
        let mixer = match layer.mixer {
            MixerConfig::Attention { has_gates, .. } => self.attention_modules(has_gates),
            MixerConfig::Delta(heads) => self.delta_modules(heads),
        };
        let feed_forward = match layer.feed_forward {
            FeedForwardConfig::Dense { width, .. } => self.dense_modules("mlp", width),
            FeedForwardConfig::Experts { mixture, shared_width } => {
                let shared =
                    shared_width.into_iter().flat_map(|width| self.dense_modules("mlp.shared_expert", width));
                self.expert_modules(mixture).into_iter().chain(shared).collect()
            }
        };
        [self.layer_norms(), mixer, feed_forward].into_iter().flatten().collect()
    }

    fn layer_norms(&self) -> Vec<LayerModule> {
        let norm = |name, role| norm(name, role, self.hidden_size);
        match self.kind.is_gemma {
            true => vec![
                norm("input_layernorm", Role::AttentionNorm),
                norm("post_attention_layernorm", Role::PostAttentionNorm),
                norm("pre_feedforward_layernorm", Role::MlpNorm),
                norm("post_feedforward_layernorm", Role::PostMlpNorm),
            ],
            false => vec![
                norm("input_layernorm", Role::AttentionNorm),
                norm("post_attention_layernorm", Role::MlpNorm),
            ],
        }
    }

    fn attention_modules(&self, has_gates: bool) -> Vec<LayerModule> {
        let (hidden, heads) = (self.hidden_size, self.heads);
        let (query, kv) = (heads.num_query * heads.dim, heads.num_kv * heads.dim);
        let qkv = |name, outputs| linear(name, Role::Qkv, [outputs, hidden], self.has_qkv_bias);
        let mut modules = match self.kind.is_fused {
            true => vec![qkv("self_attn.qkv_proj", query + 2 * kv)],
            false => {
                let query_and_gates = if has_gates { 2 * query } else { query };
                vec![
                    qkv("self_attn.q_proj", query_and_gates),
                    qkv("self_attn.k_proj", kv),
                    qkv("self_attn.v_proj", kv),
                ]
            }
        };
        modules.push(linear(
            "self_attn.o_proj",
            Role::AttentionOutput,
            [hidden, query],
            self.has_output_bias,
        ));
        if self.kind.has_qk_norm {
            modules.push(norm("self_attn.q_norm", Role::QueryNorm, heads.dim));
            modules.push(norm("self_attn.k_norm", Role::KeyNorm, heads.dim));
        }
        modules
    }

    fn delta_modules(&self, heads: DeltaHeads) -> Vec<LayerModule> {
        let (hidden, channels) = (self.hidden_size, heads.num_channels());
        let own = |name: &str, role, shape: &[usize]| LayerModule {
            name: format!("linear_attn.{name}"),
            role,
            shape: shape.into(),
            has_bias: false,
        };
        vec![
            own("in_proj_z", Role::Qkv, &[heads.output_width(), hidden]),
            own("in_proj_qkv", Role::Qkv, &[channels, hidden]),
            own("in_proj_b", Role::Qkv, &[heads.num_value, hidden]),
            own("in_proj_a", Role::Qkv, &[heads.num_value, hidden]),
            own("conv1d", Role::Convolution, &[channels, 1, CONVOLUTION_WIDTH]),
            own("A_log", Role::DecayRate, &[heads.num_value]),
            own("dt_bias", Role::StepBias, &[heads.num_value]),
            own("norm", Role::DeltaNorm, &[heads.value_dim]),
            own("out_proj", Role::AttentionOutput, &[hidden, heads.output_width()]),
        ]
    }

    fn dense_modules(&self, mlp: &str, width: usize) -> Vec<LayerModule> {
        let hidden = self.hidden_size;
        let own = |name, role, shape| linear(&format!("{mlp}.{name}"), role, shape, self.has_mlp_bias);
        let gate_up = |name, outputs| own(name, Role::GateUp, [outputs, hidden]);
        let down = own("down_proj", Role::Down, [hidden, width]);
        match self.kind.is_fused {
            true => vec![gate_up("gate_up_proj", 2 * width), down],
            false => vec![gate_up("gate_proj", width), gate_up("up_proj", width), down],
        }
    }

    fn expert_modules(&self, Mixture { routing, width, .. }: Mixture) -> Vec<LayerModule> {
        let hidden = self.hidden_size;
        let mut modules = vec![linear("mlp.gate", Role::Router, [routing.num_experts, hidden], false)];
        modules.extend(
            routing.has_shared.then(|| linear("mlp.shared_expert_gate", Role::Router, [1, hidden], false)),
        );
        for expert in 0..routing.num_experts {
            let own = |name, role, shape| linear(&format!("mlp.experts.{expert}.{name}"), role, shape, false);
            modules.extend([
                own("gate_proj", Role::ExpertGateUp(expert), [width, hidden]),
                own("up_proj", Role::ExpertGateUp(expert), [width, hidden]),
                own("down_proj", Role::ExpertDown(expert), [hidden, width]),
            ]);
        }
        modules
    }

    /// What transformers adds to a norm's weights.
    pub(crate) fn norm_offset(&self, role: Role) -> f64 {
        u8::from(self.kind.has_offset_norms && role != Role::DeltaNorm).into()
    }

    pub(crate) fn head(&self) -> Module {
        outer("lm_head", Role::Head, vec![self.vocab_size, self.hidden_size])
    }

    /// The number that adapters' low-rank changes know a matrix by. The head's is the last.
    pub(crate) fn matrix_number(&self, (layer, role): Slot) -> usize {
        let num_experts = self.mixture.map_or(0, |mixture| mixture.routing.num_experts);
        let per_layer = 4 + self.mixture.map_or(0, |_| 1 + 2 * num_experts);
        let first = layer * per_layer;
        match role {
            Role::Qkv => first,
            Role::AttentionOutput => first + 1,
            Role::GateUp => first + 2,
            Role::Down => first + 3,
            Role::Router => first + 4,
            // In the order that `Experts::forward` asks for.
            Role::ExpertGateUp(expert) => first + 5 + expert,
            Role::ExpertDown(expert) => first + 5 + num_experts + expert,
            Role::Head => self.num_layers * per_layer,
            Role::Embedding
            | Role::AttentionNorm
            | Role::QueryNorm
            | Role::KeyNorm
            | Role::Convolution
            | Role::DecayRate
            | Role::StepBias
            | Role::DeltaNorm
            | Role::PostAttentionNorm
            | Role::MlpNorm
            | Role::PostMlpNorm
            | Role::FinalNorm => unreachable!("{role:?} takes part in no product"),
        }
    }
}

/// A [`Module`], named from its layer.
struct LayerModule {
    name: String,
    role: Role,
    shape: Vec<usize>,
    has_bias: bool,
}

fn linear(name: &str, role: Role, shape: [usize; 2], has_bias: bool) -> LayerModule {
    LayerModule { name: name.to_owned(), role, shape: shape.into(), has_bias }
}

fn norm(name: &str, role: Role, width: usize) -> LayerModule {
    LayerModule { name: name.to_owned(), role, shape: vec![width], has_bias: false }
}

fn outer(name: &str, role: Role, shape: Vec<usize>) -> Module {
    Module { name: name.to_owned(), slot: (0, role), first_output: 0, shape, has_bias: false }
}
