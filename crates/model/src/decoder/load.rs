//! From a checkpoint to a decoder, and an adapter onto it.

use std::{collections::HashMap, sync::Arc};

use bytesize::ByteSize;
use candle_core::{DType, Device, Tensor};
use indicatif::ProgressBar;
use pavio_kernels::{
    Activation, Attention, Backend, DeltaHeads, DeltaRule, Experts, Matrix, Mixture, Precision, QkNorm,
    RmsNorm, Rope,
};

use super::{
    Decoder,
    attention::SelfAttention,
    delta::GatedDelta,
    feed_forward::{FeedForward, Mlp},
    layer::{Layer, Mixer, Norms},
    modules::{HeadNorms, Linear, Norm},
};
use crate::{
    Adapter, AdapterWeights, Checkpoint, MemoryPlan, ModelConfig, ModelError,
    checkpoint::{Stacked, stack, stack_experts},
    config::{FeedForwardConfig, MixerConfig, Module, Role, Slot},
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
            ropes.push(
                Rope::scaled(backend, rope.frequencies(max_context), rope.magnitude, max_context)?.into(),
            );
        }
        let loader = Loader { backend, precision, config: &config, checkpoint, slots, ropes, bar };

        Ok(Self {
            backend: backend.clone(),
            precision,
            embedding: loader.matrix((0, Role::Embedding))?,
            embedding_scale: loader.embedding_scale()?,
            layers: (0..config.num_layers).map(|index| loader.layer(index)).collect::<Result<_, _>>()?,
            final_norm: loader.norm((0, Role::FinalNorm))?,
            head: (!config.has_tied_embeddings).then(|| loader.matrix((0, Role::Head))).transpose()?,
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
        if !self.config.kind.is_gemma {
            return Ok(self.config.multipliers.of_embeddings());
        }
        // transformers rounds the scale to the model's type, and the weights were trained with it so.
        let exact = Tensor::new((self.config.hidden_size as f32).sqrt(), &Device::Cpu)?;
        Ok(exact.to_dtype(self.precision.dtype)?.to_dtype(DType::F32)?.to_scalar()?)
    }

    fn layer(&self, index: usize) -> Result<Layer, ModelError> {
        Ok(Layer {
            mixer_norms: self.norms(index, Role::AttentionNorm, Role::PostAttentionNorm)?,
            mixer: self.mixer(index)?,
            feed_forward_norms: self.norms(index, Role::MlpNorm, Role::PostMlpNorm)?,
            feed_forward: self.feed_forward(index)?,
        })
    }

    fn mixer(&self, layer: usize) -> Result<Mixer, ModelError> {
        let place = self.config.cache.place(layer);
        Ok(match self.config.layers[layer].mixer {
            MixerConfig::Attention { window, rope, scale, has_gates } => Mixer::Attention(SelfAttention {
                qkv: self.linear((layer, Role::Qkv))?,
                head_norms: self.head_norms(layer)?,
                rope: self.ropes[rope].clone(),
                settings: Attention { window, scale, cache_group: place.group, has_gates },
                store: place.store,
                output: self.linear((layer, Role::AttentionOutput))?,
            }),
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
        Ok(match self.config.layers[layer].feed_forward {
            FeedForwardConfig::Dense { activation, .. } => FeedForward::Dense(self.mlp(layer, activation)?),
            FeedForwardConfig::Experts { mixture, shared_width } => FeedForward::Experts {
                layer,
                router: self.linear((layer, Role::Router))?,
                experts: self.experts(layer, mixture)?,
                shared: shared_width
                    .map(|_| self.mlp(layer, mixture.activation).map(Box::new))
                    .transpose()?,
            },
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
        Ok(stack_experts(self.backend, self.precision, mixture, self.config.hidden_size, &experts)?)
    }

    /// It counts them as loaded.
    fn weights(&self, slot: Slot) -> Result<Stacked<'_>, ModelError> {
        let modules = &self.slots[&slot];
        self.bar.inc(modules.iter().map(|module| self.config.matrix_bytes(module, self.precision)).sum());
        modules.iter().map(|module| Ok((module, self.checkpoint.weight(module)?))).collect()
    }

    fn norms(&self, layer: usize, input: Role, output: Role) -> Result<Norms, ModelError> {
        let has_output = self.slots.contains_key(&(layer, output));
        let output = has_output.then(|| self.norm((layer, output))).transpose()?;
        Ok(Norms { input: self.norm((layer, input))?, output })
    }

    fn head_norms(&self, layer: usize) -> Result<Option<HeadNorms>, ModelError> {
        if !self.slots.contains_key(&(layer, Role::QueryNorm)) {
            return Ok(None);
        }
        let (query, key) = (self.norm((layer, Role::QueryNorm))?, self.norm((layer, Role::KeyNorm))?);
        Ok(Some(HeadNorms { layer, norms: QkNorm { query: query.norm, key: key.norm } }))
    }

    fn linear(&self, slot: Slot) -> Result<Linear, ModelError> {
        Ok(Linear { slot, matrix: self.matrix(slot)? })
    }

    fn floats(&self, slot: Slot) -> Result<Tensor, ModelError> {
        Ok(self.checkpoint.weight(&self.slots[&slot][0])?.read_all()?)
    }

    fn norm(&self, slot: Slot) -> Result<Norm, ModelError> {
        let offset = if self.checkpoint.is_converted { 0.0 } else { self.config.norm_offset(slot.1) };
        let weight = (self.floats(slot)? + offset)?;
        Ok(Norm { slot, norm: RmsNorm::new(self.backend, self.precision, &weight, self.config.norm_eps)? })
    }

    fn matrix(&self, slot: Slot) -> Result<Matrix, ModelError> {
        let modules = &self.slots[&slot];
        let matrix = stack(self.backend, self.precision, &self.weights(slot)?)?;
        let biases =
            modules.iter().filter_map(Module::bias).map(|name| Ok(self.checkpoint.get(&name)?.read_all()?));
        match &biases.collect::<Result<Vec<_>, ModelError>>()?[..] {
            [] => Ok(matrix),
            biases => Ok(matrix.with_bias(self.backend, &Tensor::cat(biases, 0)?)?),
        }
    }
}
