//! Rebuilds a model's tokenizer and templates from a GGUF file's metadata.
//!
//! A GGUF file keeps the vocabulary but only names the rules that split text, so those of each name are written here.
//! The result is the `tokenizer.json` that the model was published with.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value, json};

use crate::TokenId;
use crate::files::ModelFiles;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// How a family of byte-level tokenizers splits text into words.
struct Rules {
    /// Values of `tokenizer.ggml.pre`.
    names: &'static [&'static str],
    /// Applied in turn.
    patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is one token, though no merges lead to it.
    whole_words: bool,
    /// These two hold where the file does not say.
    composes_accents: bool,
    adds_bos: bool,
}

const PLAIN: Rules =
    Rules { names: &[], patterns: &[], whole_words: false, composes_accents: false, adds_bos: false };

const RULES: [Rules; 9] = [
    Rules {
        names: &["llama-bpe", "llama3", "llama-v3"],
        patterns: &[LLAMA3],
        whole_words: true,
        adds_bos: true,
        ..PLAIN
    },
    // SmolLM3.
    Rules { names: &["smaug-bpe"], patterns: &[LLAMA3], whole_words: true, ..PLAIN },
    // Phi-4.
    Rules { names: &["dbrx"], patterns: &[LLAMA3], ..PLAIN },
    // Phi-4-mini and gpt-oss.
    Rules { names: &["gpt-4o"], patterns: &[GPT4O], ..PLAIN },
    Rules { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], composes_accents: true, ..PLAIN },
    Rules { names: &["qwen35"], patterns: &[QWEN3_5], composes_accents: true, ..PLAIN },
    Rules { names: &["tekken", "pixtral"], patterns: &[TEKKEN], whole_words: true, adds_bos: true, ..PLAIN },
    Rules { names: &["smollm", "starcoder", "refact"], patterns: &[r"\p{N}", GPT2], ..PLAIN },
    Rules { names: &["gpt-2"], patterns: &[GPT2], ..PLAIN },
];

/// A GGUF file loses the generation configuration, in which models list these as ends of a reply.
const USUAL_ENDS: [&str; 3] = ["<|endoftext|>", "<|end_of_text|>", "<|eom_id|>"];
/// Gemma's `tokenizer.model` has these as ordinary pieces, and some converters leave them so.
const GEMMA_MARKERS: [&str; 4] = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"];
const REMEDY: &str = "serve the folder or repository that it was converted from";

/// Such as `<start_function_call>` or `<|im_end|>`. A vocabulary has one as a single piece only because it was added.
static TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"<[/|｜]?[A-Za-z][^\s<>]*>").expect("a valid pattern"));

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Reached by merges.
    Piece,
    /// Matched whole in the text.
    Added,
    Special,
    /// Fills the vocabulary up to the embedding's size.
    Padding,
}

struct Token<'a> {
    id: TokenId,
    text: &'a str,
    kind: Kind,
}

pub(crate) struct Gguf<'a> {
    metadata: &'a Map<String, Value>,
    tokens: Vec<Token<'a>>,
}

impl<'a> Gguf<'a> {
    pub fn new(metadata: &'a Map<String, Value>) -> Result<Self, String> {
        let mut gguf = Self { metadata, tokens: Vec::new() };
        let (texts, kinds) = (gguf.list("tokens")?, gguf.list("token_type")?);
        if texts.len() != kinds.len() {
            return Err(format!("it has {} tokens but {} token types; {REMEDY}", texts.len(), kinds.len()));
        }
        let templates = ["", ".tool_use"].map(|name| gguf.text(&format!("tokenizer.chat_template{name}")));
        let tags = templates.into_iter().flatten().flat_map(|template| TAG.find_iter(template));
        let tags: HashSet<_> = tags.map(|tag| tag.as_str()).collect();
        for (id, (text, kind)) in (0..).zip(texts.iter().zip(kinds)) {
            let text = text.as_str().ok_or_else(|| format!("its token {id} is not text; {REMEDY}"))?;
            let kind = match kind.as_i64() {
                _ if text.is_empty() => Kind::Padding,
                _ if GEMMA_MARKERS.contains(&text) => Kind::Special,
                // No merges lead to such a piece, so the model would get the template's markers in fragments.
                Some(1) if tags.contains(text) => Kind::Added,
                Some(1 | 6) => Kind::Piece,
                Some(2 | 3) => Kind::Special,
                Some(4) => Kind::Added,
                _ => Kind::Padding,
            };
            gguf.tokens.push(Token { id, text, kind });
        }
        Ok(gguf)
    }

    pub fn files(&self) -> ModelFiles {
        let mut files = ModelFiles {
            template: self.text("tokenizer.chat_template").map(str::to_owned),
            tool_template: self.text("tokenizer.chat_template.tool_use").map(str::to_owned),
            ..ModelFiles::default()
        };
        for (name, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            if let Some(token) = self.named(key) {
                files.named_tokens.insert(format!("{name}_token"), token.text.into());
                files.special_tokens.push(token.text.to_owned());
            }
        }
        let named = ["eos", "eot", "eom"].into_iter().filter_map(|key| self.named(key));
        let usual = self.tokens.iter().filter(|t| t.kind == Kind::Special && USUAL_ENDS.contains(&t.text));
        files.eos_ids = named.chain(usual).map(|token| (token.id, "the GGUF file")).collect();
        files
    }

    pub fn tokenizer_json(&self) -> Result<Value, String> {
        let (mut tokenizer, usually_adds_bos) = match self.setting("model").as_str().unwrap_or_default() {
            "gpt2" => {
                let rules = self.rules()?;
                (self.byte_level(rules)?, rules.adds_bos)
            }
            "llama" => {
                (self.sentencepiece(self.merges_by_score()?.into_iter().map(Vec::from).collect()), true)
            }
            "gemma4" => (self.sentencepiece(self.list("merges")?.as_slice().into()), true),
            other => {
                return Err(format!(
                    "its tokenizer is of the kind `{other}`, not gpt2, llama or gemma4; {REMEDY}"
                ));
            }
        };
        let tokens = || self.tokens.iter().filter(|token| token.kind != Kind::Padding);
        tokenizer["model"]["type"] = "BPE".into();
        tokenizer["model"]["vocab"] = tokens().map(|token| (token.text, token.id)).collect();
        tokenizer["added_tokens"] =
            tokens().filter(|token| token.kind != Kind::Piece).map(|token| self.added(token)).collect();

        let adds_bos = self.setting("add_bos_token").as_bool().unwrap_or(usually_adds_bos);
        if let Some(bos) = self.named("bos").filter(|_| adds_bos) {
            let single = json!([{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
            let special = json!({"bos": {"id": "bos", "ids": [bos.id], "tokens": [bos.text]}});
            tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special});
        }
        Ok(tokenizer)
    }

    fn rules(&self) -> Result<&'static Rules, String> {
        let name = self.setting("pre").as_str().unwrap_or("default");
        RULES.iter().find(|rules| rules.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = RULES.iter().flat_map(|rules| rules.names).copied().collect();
            let fault = match name {
                "default" => "it does not name its pre-tokenizer, as files from old converters do not".into(),
                _ => format!("its pre-tokenizer `{name}` is none of {}", known.join(", ")),
            };
            format!("{fault}, and a guess would give the model other tokens than it was trained on; {REMEDY}")
        })
    }

    fn byte_level(&self, rules: &Rules) -> Result<Value, String> {
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let steps: Vec<_> = rules.patterns.iter().map(split).chain([bytes.clone()]).collect();
        let composes = self.setting("normalizer.nfc").as_bool().unwrap_or(rules.composes_accents);
        Ok(json!({
            "normalizer": composes.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes,
            "model": {"merges": self.list("merges")?, "ignore_merges": rules.whole_words},
        }))
    }

    fn sentencepiece(&self, merges: Value) -> Value {
        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        let mut tokenizer = json!({"model": {"merges": merges, "byte_fallback": true}});

        // Mistral's tokenizers put a space only before the whole text, which older converters did not record.
        let is_mistral =
            self.tokens.iter().any(|token| token.kind == Kind::Special && token.text == "[INST]")
                || self.text("tokenizer.chat_template").is_some_and(|template| template.contains(" [INST]"));
        let scheme = self.setting("metaspace.prepend_scheme").as_str().or(is_mistral.then_some("first"));
        if *self.setting("add_space_prefix") == false || scheme == Some("never") {
            tokenizer["normalizer"] = replace(" ", "▁");
        } else {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            if let Some(scheme) = scheme {
                tokenizer["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
            } else {
                let steps = [json!({"type": "Prepend", "prepend": "▁"}), replace(" ", "▁")];
                tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": steps});
            }
        }
        tokenizer["decoder"] = json!({"type": "Sequence", "decoders": decoders});
        tokenizer
    }

    /// SentencePiece joins the two neighbours that make the piece of the highest score. As merges, that is every way
    /// to cut each piece in two, the best piece first.
    fn merges_by_score(&self) -> Result<Vec<[&str; 2]>, String> {
        let scores = self.list("scores")?;
        let score = |token: &Token| scores.get(token.id as usize).and_then(Value::as_f64).unwrap_or(f64::MIN);
        let pieces = self.tokens.iter().filter(|token| token.kind == Kind::Piece);
        let mut ranks: HashMap<_, _> = pieces.clone().map(|token| (token.text, -score(token))).collect();
        // A file converted without tokenizer.model has one score for all. Ids follow the true scores, but for the
        // runs of spaces, which come last.
        if pieces.clone().map(score).is_sorted() && pieces.clone().map(score).rev().is_sorted() {
            let is_spaces = |token: &Token| token.text.chars().all(|c| c == '▁');
            let rank = |token: &Token| if is_spaces(token) { f64::MAX } else { token.id.into() };
            ranks.extend(pieces.clone().map(|token| (token.text, rank(token))));
        }
        let mut merges = Vec::new();
        for Token { text, .. } in pieces {
            let halves = text.char_indices().skip(1).map(|(at, _)| [&text[..at], &text[at..]]);
            let known = halves.filter(|halves| halves.iter().all(|half| ranks.contains_key(half)));
            merges.extend(known.map(|halves| (ranks[text], halves)));
        }
        // Among equals SentencePiece goes from the left, so a run grows as long as it can.
        let lengths = |halves: &[&str; 2]| halves.map(|half| half.chars().count());
        merges.sort_by(|(a, first), (b, second)| {
            a.total_cmp(b).then_with(|| lengths(second).cmp(&lengths(first)))
        });
        Ok(merges.into_iter().map(|(_, halves)| halves).collect())
    }

    fn added(&self, token: &Token) -> Value {
        // Phi's markers swallow the whitespace after them, and Phi-4's that before them too. No GGUF key says so.
        let rstrip = self.text("general.architecture") == Some("phi3")
            && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.text);
        json!({
            "id": token.id,
            "content": token.text,
            "special": token.kind == Kind::Special,
            "lstrip": rstrip && self.setting("pre") == "dbrx",
            "rstrip": rstrip,
            "normalized": false,
            "single_word": false,
        })
    }

    fn text(&self, key: &str) -> Option<&'a str> {
        self.metadata.get(key)?.as_str()
    }

    fn setting(&self, name: &str) -> &'a Value {
        self.metadata.get(&format!("tokenizer.ggml.{name}")).unwrap_or(&Value::Null)
    }

    fn list(&self, name: &str) -> Result<&'a Vec<Value>, String> {
        self.setting(name).as_array().ok_or_else(|| format!("it has no tokenizer.ggml.{name}; {REMEDY}"))
    }

    fn named(&self, name: &str) -> Option<&Token<'a>> {
        self.tokens.get(usize::try_from(self.setting(&format!("{name}_token_id")).as_u64()?).ok()?)
    }
}
