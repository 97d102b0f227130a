//! From a checkpoint to a decoder, and an adapter onto it.

use std::{collections::HashMap, sync::Arc};

use bytesize::ByteSize;
use candle_core::{DType, Device, Tensor};
use indicatif::ProgressBar;
use pavio_kernels::{
    Activation, Array, Attention, Backend, DeltaHeads, DeltaRule, Experts, Matrix, Mixture, Precision,
    RmsNorm, Rope,
};

use super::{
    Decoder,
    attention::SelfAttention,
    delta::GatedDelta,
    draft_head::DraftHead,
    feed_forward::{Branches, FeedForward, Mlp, RoutedExperts},
    layer::{Layer, Mixer, Norms},
    layer_inputs::{LayerInput, LayerInputs},
    modules::{HeadNorms, Linear, Norm},
};
use crate::{
    Adapter, AdapterWeights, Checkpoint, MemoryPlan, ModelConfig, ModelError,
    checkpoint::{Stacked, stack, stack_experts},
    config::{AttentionConfig, FeedForwardConfig, LayerInputsConfig, MixerConfig, Module, Role, Slot},
    plan::SPARE_BYTES,
    progress::progress_bar,
};

impl Decoder {
    /// Matrices that the checkpoint holds as blocks stay so. The others take `precision`.
    pub fn load(
        backend: &Backend,
        precision: Precision,
        config: &ModelConfig,
        checkpoint: &Checkpoint,
        plan: &MemoryPlan,
    ) -> Result<Self, ModelError> {
        let config = config.clone().fitted_to(checkpoint)?;
        checkpoint.verify(&config)?;
        let mut slots = HashMap::<_, Vec<_>>::new();
        config.modules().into_iter().for_each(|module| slots.entry(module.slot).or_default().push(module));
        let bar = progress_bar("Loading the weights".to_owned(), config.weight_bytes(precision));
        let max_context = plan.widest_limits.max_context;
        let mut ropes = Vec::new();
        for rope in &config.ropes {
            let table = Rope::scaled(backend, rope.frequencies(max_context), rope.magnitude, max_context)?;
            ropes.push(Arc::new(match rope.spatial_pairs {
                Some(_) => table.with_axes(backend, |pair| rope.axis_of(pair))?,
                None => table,
            }));
        }
        let loader = Loader { backend, precision, config: &config, checkpoint, slots, ropes, bar };

        Ok(Self {
            backend: backend.clone(),
            precision,
            embedding: loader.matrix((0, Role::Embedding))?,
            embedding_scale: loader.embedding_scale()?,
            layer_inputs: config.layer_inputs.map(|inputs| loader.layer_inputs(inputs)).transpose()?,
            layers: (0..config.num_layers).map(|index| loader.layer(index)).collect::<Result<_, _>>()?,
            final_norm: loader.norm((0, Role::FinalNorm))?,
            head: (!config.has_tied_embeddings).then(|| loader.matrix((0, Role::Head))).transpose()?,
            draft_head: config.has_draft_head().then(|| loader.draft_head(plan)).transpose()?,
            step_bytes: crate::plan::step_bytes(&config, plan.limits),
            config: config.clone(),
        })
    }

    /// Moves an adapter to the device. On a GPU, only the thread that runs the decoder may call this or drop the result.
    pub fn load_adapter(&self, weights: AdapterWeights) -> Result<Adapter, ModelError> {
        let needed = weights.device_bytes(self.precision);
        // On a GPU the steps hold their memory already. Half of the margin lets the adapters that were planned for in.
        let margin = SPARE_BYTES / 2 + if self.backend.is_gpu() { 0 } else { self.step_bytes };
        let spare = self.backend.free_memory().unwrap_or(u64::MAX).saturating_sub(margin);
        if needed > spare {
            return Err(ModelError::Unsupported(format!(
                "the adapter needs {}, and the device can spare {}; unload another, or restart with a smaller \
                 --kv-memory",
                ByteSize(needed),
                ByteSize(spare)
            )));
        }
        Adapter::load(&self.backend, self.precision, &self.config, weights)
    }
}

struct Loader<'a> {
    backend: &'a Backend,
    precision: Precision,
    config: &'a ModelConfig,
    checkpoint: &'a Checkpoint,
    slots: HashMap<Slot, Vec<Module>>,
    /// One for each of the configuration's.
    ropes: Vec<Arc<Rope>>,
    bar: ProgressBar,
}

impl Loader<'_> {
    fn embedding_scale(&self) -> Result<f32, ModelError> {
        match self.config.kind.is_gemma {
            true => self.rounded_root(self.config.hidden_size),
            false => Ok(self.config.multipliers.of_embeddings()),
        }
    }

    /// transformers rounds an embedding's scale to the model's type, and the weights were trained with it so.
    fn rounded_root(&self, width: usize) -> Result<f32, ModelError> {
        let exact = Tensor::new((width as f32).sqrt(), &Device::Cpu)?;
        Ok(exact.to_dtype(self.precision.dtype)?.to_dtype(DType::F32)?.to_scalar()?)
    }

    fn layer_inputs(&self, inputs: LayerInputsConfig) -> Result<LayerInputs, ModelError> {
        Ok(LayerInputs {
            embedding: self.matrix((0, Role::LayerEmbedding))?,
            embedding_scale: self.rounded_root(inputs.width)?,
            projection: self.linear((0, Role::LayerProjection))?,
            norm: self.norm((0, Role::LayerProjectionNorm))?,
            dtype: self.backend.activation_dtype(self.precision),
        })
    }

    fn draft_head(&self, plan: &MemoryPlan) -> Result<DraftHead, ModelError> {
        Ok(DraftHead {
            embedding_norm: self.norm((0, Role::DraftEmbeddingNorm))?,
            hidden_norm: self.norm((0, Role::DraftHiddenNorm))?,
            projection: self.matrix((0, Role::DraftProjection))?,
            layer: self.layer(self.config.num_layers)?,
            norm: self.norm((0, Role::DraftNorm))?,
            max_step_rows: plan.widest_limits.max_tokens,
        })
    }

    /// Loads what a slot holds, if the model has it.
    fn optional<T>(
        &self,
        slot: Slot,
        load: impl FnOnce(&Self, Slot) -> Result<T, ModelError>,
    ) -> Result<Option<T>, ModelError> {
        self.slots.contains_key(&slot).then(|| load(self, slot)).transpose()
    }

    fn layer(&self, index: usize) -> Result<Layer, ModelError> {
        let scalar = self.optional((index, Role::LayerScalar), Self::floats)?;
        Ok(Layer {
            mixer_norms: self.norms(index, Role::AttentionNorm, Role::PostAttentionNorm)?,
            mixer: self.mixer(index)?,
            feed_forward_norms: self.norms(index, Role::MlpNorm, Role::PostMlpNorm)?,
            feed_forward: self.feed_forward(index)?,
            input: self.config.layer_inputs.map(|_| self.layer_input(index)).transpose()?,
            scalar: scalar.map_or(Ok(1.0), |scalar| scalar.get(0)?.to_scalar())?,
        })
    }

    fn layer_input(&self, layer: usize) -> Result<LayerInput, ModelError> {
        Ok(LayerInput {
            layer,
            gate: self.linear((layer, Role::LayerInputGate))?,
            activation: self.config.layer(layer).feed_forward.activation(),
            output: self.linear((layer, Role::LayerInputOutput))?,
            norm: self.norm((layer, Role::LayerInputNorm))?,
        })
    }

    fn mixer(&self, layer: usize) -> Result<Mixer, ModelError> {
        let place = self.config.cache.place(layer);
        Ok(match self.config.layer(layer).mixer {
            MixerConfig::Attention(AttentionConfig { heads, projections, window, rope, scale }) => {
                let value_eps = self.config.kind.is_gemma4.then_some(self.config.norm_eps);
                let sinks = self.optional((layer, Role::Sinks), Self::floats)?;
                Mixer::Attention(SelfAttention {
                    qkv: self.linear((layer, Role::Qkv))?,
                    head_norms: HeadNorms {
                        query: self.optional((layer, Role::QueryNorm), Self::norm)?,
                        key: self.optional((layer, Role::KeyNorm), Self::norm)?,
                    },
                    rope: self.ropes[rope].clone(),
                    sinks: sinks.map(|sinks| Array::upload(self.backend, &sinks, DType::F32)).transpose()?,
                    settings: Attention {
                        heads,
                        projections,
                        window,
                        // As in Gemma 4, the only family whose images ask for it.
                        sees_ahead: window.is_some(),
                        scale,
                        value_eps,
                        cache_group: place.group,
                        part: place.part,
                    },
                    store: place.store,
                    output: self.linear((layer, Role::AttentionOutput))?,
                })
            }
            MixerConfig::Delta(heads) => Mixer::Delta(GatedDelta {
                input: self.linear((layer, Role::Qkv))?,
                rule: self.delta_rule(layer, heads)?,
                norm: self.norm((layer, Role::DeltaNorm))?,
                store: place.store,
                output: self.linear((layer, Role::AttentionOutput))?,
            }),
        })
    }

    fn delta_rule(&self, layer: usize, heads: DeltaHeads) -> Result<DeltaRule, ModelError> {
        let [convolution, rates, biases] =
            [Role::Convolution, Role::DecayRate, Role::StepBias].map(|role| self.floats((layer, role)));
        let rates = if self.checkpoint.is_converted { rates? } else { rates?.exp()?.neg()? };
        Ok(DeltaRule::new(self.backend, heads, &convolution?, &rates, &biases?)?)
    }

    fn feed_forward(&self, layer: usize) -> Result<FeedForward, ModelError> {
        Ok(match self.config.layer(layer).feed_forward {
            FeedForwardConfig::Dense { activation, .. } => {
                FeedForward::Dense(self.mlp(layer, activation)?.into())
            }
            FeedForwardConfig::Experts { mixture, .. } => {
                FeedForward::Experts(self.routed_experts(layer, mixture)?.into())
            }
            FeedForwardConfig::Both { mixture, .. } => FeedForward::Both(Box::new(Branches {
                dense: self.mlp(layer, mixture.activation)?,
                dense_output_norm: self.norm((layer, Role::DenseOutputNorm))?,
                router_norm: self.norm((layer, Role::RouterNorm))?,
                experts_norm: self.norm((layer, Role::ExpertsNorm))?,
                experts: self.routed_experts(layer, mixture)?,
                experts_output_norm: self.norm((layer, Role::ExpertsOutputNorm))?,
            })),
        })
    }

    fn routed_experts(&self, layer: usize, mixture: Mixture) -> Result<RoutedExperts, ModelError> {
        Ok(RoutedExperts {
            layer,
            router: self.linear((layer, Role::Router))?,
            experts: self.experts(layer, mixture)?,
            shared: mixture.routing.has_shared.then(|| self.mlp(layer, mixture.activation)).transpose()?,
        })
    }

    fn mlp(&self, layer: usize, activation: Activation) -> Result<Mlp, ModelError> {
        Ok(Mlp {
            gate_up: self.linear((layer, Role::GateUp))?,
            activation,
            down: self.linear((layer, Role::Down))?,
        })
    }

    fn experts(&self, layer: usize, mixture: Mixture) -> Result<Experts, ModelError> {
        let mut experts = Vec::new();
        for expert in 0..mixture.routing.num_experts {
            let gate_up = self.weights((layer, Role::ExpertGateUp(expert)))?;
            experts.push([gate_up, self.weights((layer, Role::ExpertDown(expert)))?]);
        }
        let mut experts =
            stack_experts(self.backend, self.precision, mixture, self.config.hidden_size, &experts)?;
        let biases = |role: fn(usize) -> Role| {
            self.biases((0..mixture.routing.num_experts).map(|expert| (layer, role(expert))))
        };
        if let Some((gate_up, down)) = biases(Role::ExpertGateUp)?.zip(biases(Role::ExpertDown)?) {
            experts = experts.with_biases(&gate_up, &down)?;
        }
        if let Some(scales) = self.optional((layer, Role::ExpertScales), Self::floats)? {
            experts = experts.with_scales(&scales)?;
        }
        Ok(experts)
    }

    /// Those of all the slots' modules, end to end.
    fn biases(&self, slots: impl IntoIterator<Item = Slot>) -> Result<Option<Tensor>, ModelError> {
        let names = slots.into_iter().flat_map(|slot| &self.slots[&slot]).filter_map(Module::bias);
        let biases = names
            .map(|name| Ok(self.checkpoint.get(&name)?.read_all()?))
            .collect::<Result<Vec<_>, ModelError>>()?;
        Ok((!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?)
    }

    /// It counts them as loaded.
    fn weights(&self, slot: Slot) -> Result<Stacked<'_>, ModelError> {
        let modules = &self.slots[&slot];
        self.bar.inc(modules.iter().map(|module| self.config.matrix_bytes(module, self.precision)).sum());
        modules.iter().map(|module| Ok((module, self.checkpoint.weight(module)?))).collect()
    }

    fn norms(&self, layer: usize, input: Role, output: Role) -> Result<Norms, ModelError> {
        Ok(Norms { input: self.norm((layer, input))?, output: self.optional((layer, output), Self::norm)? })
    }

    fn linear(&self, slot: Slot) -> Result<Linear, ModelError> {
        Ok(Linear { slot, matrix: self.matrix(slot)? })
    }

    fn floats(&self, slot: Slot) -> Result<Tensor, ModelError> {
        Ok(self.checkpoint.weight(&self.slots[&slot][0])?.read_all()?)
    }

    fn norm(&self, slot: Slot) -> Result<Norm, ModelError> {
        let offset = if self.checkpoint.is_converted { 0.0 } else { self.config.norm_offset(slot.1) };
        let factor =
            if slot.1 == Role::RouterNorm { (self.config.hidden_size as f64).sqrt().recip() } else { 1.0 };
        let weight = self.floats(slot)?.affine(factor, offset)?;
        Ok(Norm { slot, norm: RmsNorm::new(self.backend, self.precision, &weight, self.config.norm_eps)? })
    }

    fn matrix(&self, slot: Slot) -> Result<Matrix, ModelError> {
        let matrix = stack(self.backend, self.precision, &self.weights(slot)?)?;
        Ok(match self.biases([slot])? {
            Some(bias) => matrix.with_bias(self.backend, &bias)?,
            None => matrix,
        })
    }
}
