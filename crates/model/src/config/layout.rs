//! The modules that a configuration implies, under transformers' names. Loading, checking, planning, quantizing and
//! adapters all work from this one list.

use pavio_kernels::{CONVOLUTION_WIDTH, DeltaHeads, Mixture, Projections};

use super::{AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, ModelConfig, Module, Role, Slot};

impl ModelConfig {
    /// Every module that has weights of its own, so not a tied head.
    pub(crate) fn modules(&self) -> Vec<Module> {
        let hidden = self.hidden_size;
        let mut modules = vec![outer("model.embed_tokens", Role::Embedding, vec![self.vocab_size, hidden])];
        for (index, layer) in self.layers.iter().enumerate() {
            modules.extend(self.placed(&format!("model.layers.{index}"), index, layer));
        }
        if let Some(inputs) = self.layer_inputs {
            let all = self.num_layers * inputs.width;
            modules.extend([
                outer("model.embed_tokens_per_layer", Role::LayerEmbedding, vec![inputs.vocab_size, all]),
                outer("model.per_layer_model_projection", Role::LayerProjection, vec![all, hidden]),
                outer("model.per_layer_projection_norm", Role::LayerProjectionNorm, vec![inputs.width]),
            ]);
        }
        modules.push(outer("model.norm", Role::FinalNorm, vec![hidden]));
        modules.extend((!self.has_tied_embeddings).then(|| self.head()));
        if let Some(layer) = &self.draft_layer {
            modules.extend([
                outer("mtp.pre_fc_norm_embedding", Role::DraftEmbeddingNorm, vec![hidden]),
                outer("mtp.pre_fc_norm_hidden", Role::DraftHiddenNorm, vec![hidden]),
                outer("mtp.fc", Role::DraftProjection, vec![hidden, 2 * hidden]),
                outer("mtp.norm", Role::DraftNorm, vec![hidden]),
            ]);
            modules.extend(self.placed("mtp.layers.0", self.num_layers, layer));
        }
        modules
    }

    /// The modules of a layer that has this name and this index.
    fn placed(&self, prefix: &str, index: usize, layer: &LayerConfig) -> Vec<Module> {
        let mut modules = Vec::<Module>::new();
        for LayerModule { name, role, shape, has_bias } in self.modules_of(layer) {
            let (name, slot) = (format!("{prefix}.{name}"), (index, role));
            let above = modules.last().filter(|last| last.slot == slot);
            let first_output = above.map_or(0, |above| above.first_output + above.shape[0]);
            modules.push(Module { name, slot, first_output, shape, has_bias });
        }
        modules
    }

    fn modules_of(&self, layer: &LayerConfig) -> Vec<LayerModule> {
        let mixer = match layer.mixer {
            MixerConfig::Attention(attention) => self.attention_modules(attention),
            MixerConfig::Delta(heads) => self.delta_modules(heads),
        };
        let feed_forward = match layer.feed_forward {
            FeedForwardConfig::Dense { width, .. } => self.dense_modules("mlp", width),
            FeedForwardConfig::Experts { mixture, shared_width } => {
                let shared =
                    shared_width.into_iter().flat_map(|width| self.dense_modules("mlp.shared_expert", width));
                self.expert_modules(mixture).into_iter().chain(shared).collect()
            }
            FeedForwardConfig::Both { width, mixture } => {
                [self.dense_modules("mlp", width), self.expert_modules(mixture), self.branch_modules(mixture)]
                    .into_iter()
                    .flatten()
                    .collect()
            }
        };
        [self.layer_norms(), mixer, feed_forward, self.closing_modules()].into_iter().flatten().collect()
    }

    /// What follows the feed-forward part.
    fn closing_modules(&self) -> Vec<LayerModule> {
        let hidden = self.hidden_size;
        let of_inputs = self.layer_inputs.into_iter().flat_map(|inputs| {
            [
                linear("per_layer_input_gate", Role::LayerInputGate, [inputs.width, hidden], false),
                linear("per_layer_projection", Role::LayerInputOutput, [hidden, inputs.width], false),
                vector("post_per_layer_input_norm", Role::LayerInputNorm, hidden),
            ]
        });
        of_inputs.chain(self.kind.is_gemma4.then(|| vector("layer_scalar", Role::LayerScalar, 1))).collect()
    }

    fn branch_modules(&self, mixture: Mixture) -> Vec<LayerModule> {
        let norm = |name, role| vector(name, role, self.hidden_size);
        vec![
            norm("router.scale", Role::RouterNorm),
            vector("router.per_expert_scale", Role::ExpertScales, mixture.routing.num_experts),
            norm("post_feedforward_layernorm_1", Role::DenseOutputNorm),
            norm("pre_feedforward_layernorm_2", Role::ExpertsNorm),
            norm("post_feedforward_layernorm_2", Role::ExpertsOutputNorm),
        ]
    }

    fn layer_norms(&self) -> Vec<LayerModule> {
        let norm = |name, role| vector(name, role, self.hidden_size);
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

    fn attention_modules(
        &self,
        AttentionConfig { heads, projections, .. }: AttentionConfig,
    ) -> Vec<LayerModule> {
        let (hidden, query, kv) = (self.hidden_size, heads.num_query * heads.dim, heads.num_kv * heads.dim);
        let stacked = match projections {
            _ if self.kind.is_fused => vec![("qkv_proj", query + 2 * kv)],
            Projections::Qkv => vec![("q_proj", query), ("k_proj", kv), ("v_proj", kv)],
            Projections::GatedQkv => vec![("q_proj", 2 * query), ("k_proj", kv), ("v_proj", kv)],
            Projections::Qk => vec![("q_proj", query), ("k_proj", kv)],
            Projections::Q => vec![("q_proj", query)],
        };
        let qkv = |(name, outputs)| {
            linear(&format!("self_attn.{name}"), Role::Qkv, [outputs, hidden], self.has_qkv_bias)
        };
        let mut modules = Vec::from_iter(stacked.into_iter().map(qkv));
        modules.push(linear(
            "self_attn.o_proj",
            Role::AttentionOutput,
            [hidden, query],
            self.has_output_bias,
        ));
        if self.kind.has_qk_norm {
            modules.push(vector("self_attn.q_norm", Role::QueryNorm, heads.dim));
            modules.extend(
                (projections != Projections::Q).then(|| vector("self_attn.k_norm", Role::KeyNorm, heads.dim)),
            );
        }
        modules.extend(self.kind.is_gpt_oss.then(|| vector("self_attn.sinks", Role::Sinks, heads.num_query)));
        modules
    }

    /// Whether a tensor is for the keys or values of a layer that takes an earlier layer's. Some files have such.
    pub(crate) fn is_overshadowed(&self, tensor: &str) -> bool {
        let Some((layer, rest)) =
            tensor.strip_prefix("model.layers.").and_then(|rest| rest.split_once(".self_attn."))
        else {
            return false;
        };
        let attention = layer.parse().ok().and_then(|layer: usize| self.layers.get(layer)?.attention());
        attention.is_some_and(|it| it.projections == Projections::Q)
            && ["k_proj.", "v_proj.", "k_norm."].iter().any(|it| rest.starts_with(it))
    }

    /// The name of the module that holds a layer's experts, within the layer.
    pub(crate) fn experts_name(&self) -> &'static str {
        if self.kind.is_gemma4 { "experts" } else { "mlp.experts" }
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
        let (router, has_bias) =
            (if self.kind.is_gemma4 { "router.proj" } else { "mlp.gate" }, self.kind.is_gpt_oss);
        let mut modules = vec![linear(router, Role::Router, [routing.num_experts, hidden], has_bias)];
        modules.extend(
            routing.has_shared.then(|| linear("mlp.shared_expert_gate", Role::Router, [1, hidden], false)),
        );
        for expert in 0..routing.num_experts {
            let own = |name, role, shape| {
                linear(&format!("{}.{expert}.{name}", self.experts_name()), role, shape, has_bias)
            };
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
        let num_of_inputs = self.layer_inputs.map_or(0, |_| 2);
        let per_layer = 4 + self.mixture.map_or(0, |_| 1 + 2 * num_experts) + num_of_inputs;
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
            Role::LayerInputGate => first + per_layer - 2,
            Role::LayerInputOutput => first + per_layer - 1,
            Role::LayerProjection => self.num_layers * per_layer,
            Role::Head => self.num_layers * per_layer + usize::from(self.layer_inputs.is_some()),
            _ => unreachable!("{role:?} takes part in no product"),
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

fn vector(name: &str, role: Role, width: usize) -> LayerModule {
    LayerModule { name: name.to_owned(), role, shape: vec![width], has_bias: false }
}

fn outer(name: &str, role: Role, shape: Vec<usize>) -> Module {
    Module { name: name.to_owned(), slot: (0, role), first_output: 0, shape, has_bias: false }
}
