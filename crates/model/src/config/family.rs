//! What sets each family apart from Llama, as transformers defines it.

use serde_json::{Value, json};

/// Which layers have a sliding window, where `layer_types` does not say.
#[derive(Clone, Copy, Debug)]
pub enum Windows {
    Never,
    /// All of them, if there is a `sliding_window`.
    Everywhere,
    /// All of them, with `use_sliding_window`.
    OnRequest,
    /// With `use_sliding_window`, those from `max_window_layers` on.
    Upper,
    /// With `use_sliding_window`, those without RoPE.
    WithoutRope,
    /// All but the last of every `sliding_window_pattern` layers. They have a RoPE of their own.
    Patterned,
    /// Every other one, from the first.
    Alternating,
}

/// Which projections have a bias.
#[derive(Clone, Copy, Debug)]
pub enum Biases {
    Never,
    /// Queries, keys and values.
    Qkv,
    /// All four of attention, with `attention_bias`.
    Attention,
    /// Those, and the MLP's with `mlp_bias`.
    AttentionAndMlp,
}

/// Which layers have a mixture of experts, usually in place of the MLP.
#[derive(Clone, Copy, Debug)]
pub enum Mixtures {
    Never,
    /// An expert is `intermediate_size` wide, and a token's weights add up to 1.
    Everywhere,
    /// Every `decoder_sparse_step`th, but not `mlp_only_layers`. An expert is `moe_intermediate_size` wide, and the
    /// weights add up to 1 with `norm_topk_prob`.
    Spaced,
    /// All of them. An expert is `moe_intermediate_size` wide, the weights add up to 1, and a shared expert is added.
    WithShared,
    /// With `enable_moe_block` all of them, beside the MLP. An expert is `moe_intermediate_size` wide.
    BesideDense,
}

#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// That of the multimodal model whose `text_config` it is.
    pub multimodal_type: Option<&'static str>,
    pub windows: Windows,
    pub biases: Biases,
    pub mixtures: Mixtures,
    pub has_qk_norm: bool,
    /// The checkpoint has `qkv_proj` and `gate_up_proj`.
    pub is_fused: bool,
    /// Norms also follow attention and the MLP, and embeddings are scaled.
    pub is_gemma: bool,
    /// It reads the keys of `gemma4.rs`, normalises values, and scales each layer's output.
    pub is_gemma4: bool,
    /// Attention has sinks, the router and the experts have biases, and the experts clamp their activations.
    pub is_gpt_oss: bool,
    /// A norm multiplies by 1 + its weight, but for that of the gated delta rule.
    pub has_offset_norms: bool,
    /// Most layers have the gated delta rule, and the attention of the others has an output gate.
    pub is_hybrid: bool,
    /// RoPE may turn only a part of each head.
    pub has_partial_rope: bool,
    /// It reads Granite's [`Multipliers`](super::Multipliers).
    pub has_multipliers: bool,
    /// What transformers assumes for a key that `config.json` leaves out.
    pub defaults: fn() -> Value,
}

const LLAMA: Family = Family {
    model_type: "llama",
    multimodal_type: None,
    windows: Windows::Never,
    biases: Biases::AttentionAndMlp,
    mixtures: Mixtures::Never,
    has_qk_norm: false,
    is_fused: false,
    is_gemma: false,
    is_gemma4: false,
    is_gpt_oss: false,
    has_offset_norms: false,
    is_hybrid: false,
    has_partial_rope: false,
    has_multipliers: false,
    defaults: || json!({"max_position_embeddings": 2048}),
};

const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    multimodal_type: Some("qwen3_5"),
    biases: Biases::Attention,
    has_qk_norm: true,
    has_offset_norms: true,
    is_hybrid: true,
    has_partial_rope: true,
    defaults: || {
        json!({"vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32,
            "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768,
            "partial_rotary_factor": 0.25})
    },
    ..LLAMA
};

const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    multimodal_type: Some("gemma4"),
    windows: Windows::Patterned,
    biases: Biases::Attention,
    mixtures: Mixtures::BesideDense,
    has_qk_norm: true,
    is_gemma: true,
    is_gemma4: true,
    defaults: || gemma4_defaults(131_072, 512, 256),
    ..LLAMA
};

fn gemma4_defaults(max_positions: usize, window: usize, layer_input_width: usize) -> Value {
    json!({"vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "max_position_embeddings": max_positions, "sliding_window": window, "sliding_window_pattern": 6,
        "tie_word_embeddings": true, "hidden_size_per_layer_input": layer_input_width,
        "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})
}

pub static FAMILIES: [Family; 15] = [
    LLAMA,
    Family {
        model_type: "qwen2",
        windows: Windows::Upper,
        biases: Biases::Qkv,
        defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}),
        ..LLAMA
    },
    Family {
        model_type: "qwen3",
        windows: Windows::Upper,
        biases: Biases::Attention,
        has_qk_norm: true,
        defaults: || {
            json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28,
                "head_dim": 128})
        },
        ..LLAMA
    },
    Family {
        model_type: "qwen3_moe",
        windows: Windows::OnRequest,
        biases: Biases::Attention,
        mixtures: Mixtures::Spaced,
        has_qk_norm: true,
        defaults: || {
            json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "num_key_value_heads": 4,
                "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8})
        },
        ..LLAMA
    },
    QWEN3_5,
    Family {
        model_type: "qwen3_5_moe_text",
        multimodal_type: Some("qwen3_5_moe"),
        mixtures: Mixtures::WithShared,
        defaults: || {
            json!({"vocab_size": 248_320, "hidden_size": 2048, "intermediate_size": 512, "num_hidden_layers": 40,
                "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768,
                "partial_rotary_factor": 0.25, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                "num_experts": 256, "num_experts_per_tok": 8})
        },
        ..QWEN3_5
    },
    Family { model_type: "granite", has_multipliers: true, ..LLAMA },
    Family {
        model_type: "granitemoe",
        biases: Biases::Attention,
        mixtures: Mixtures::Everywhere,
        has_multipliers: true,
        defaults: || json!({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}),
        ..LLAMA
    },
    Family {
        model_type: "mistral",
        windows: Windows::Everywhere,
        biases: Biases::Never,
        defaults: || json!({"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8}),
        ..LLAMA
    },
    Family {
        model_type: "phi3",
        windows: Windows::Everywhere,
        biases: Biases::Never,
        is_fused: true,
        has_partial_rope: true,
        defaults: || json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
        ..LLAMA
    },
    // A multimodal checkpoint's `text_config` lists only what differs from these.
    Family {
        model_type: "gemma3_text",
        multimodal_type: Some("gemma3"),
        windows: Windows::Patterned,
        biases: Biases::Attention,
        has_qk_norm: true,
        is_gemma: true,
        has_offset_norms: true,
        defaults: || {
            json!({"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                "sliding_window_pattern": 6, "tie_word_embeddings": true})
        },
        ..LLAMA
    },
    GEMMA4,
    Family {
        model_type: "gemma4_unified_text",
        multimodal_type: Some("gemma4_unified"),
        defaults: || gemma4_defaults(262_144, 1024, 0),
        ..GEMMA4
    },
    Family {
        model_type: "gpt_oss",
        windows: Windows::Alternating,
        biases: Biases::Attention,
        mixtures: Mixtures::Everywhere,
        is_gpt_oss: true,
        defaults: || {
            json!({"max_position_embeddings": 131_072, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
                "attention_bias": true, "rms_norm_eps": 1e-5, "num_local_experts": 128, "num_experts_per_tok": 4,
                "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": false,
                    "original_max_position_embeddings": 4096}})
        },
        ..LLAMA
    },
    Family {
        model_type: "smollm3",
        windows: Windows::WithoutRope,
        defaults: || {
            json!({"max_position_embeddings": 32_768, "num_key_value_heads": 4, "no_rope_layer_interval": 4,
                "tie_word_embeddings": true})
        },
        ..LLAMA
    },
];

impl Family {
    pub fn default_theta(&self, is_sliding: bool) -> f64 {
        match self.model_type {
            "smollm3" => 2e6,
            "gpt_oss" => 1.5e5,
            _ if self.is_gemma && !is_sliding => 1e6,
            _ => 1e4,
        }
    }
}
