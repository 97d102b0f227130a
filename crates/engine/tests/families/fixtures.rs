//! What `families.py`, `adapters.py` and `gguf_files.py` in `scripts/reference` wrote, on any device.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use pavio_engine::{Engine, EngineOptions, EngineRequest};
use pavio_kernels::{Backend, DType, DeviceChoice, Precision};
use pavio_model::{
    Adapter, AdapterConfig, AdapterWeights, Checkpoint, Decoder, MemoryPlan, MemoryRequest, ModelConfig,
    ModelError, Source,
};
use serde::Deserialize;

use crate::support::{Case, OPTIONS, Reply, greedy, largest_error, run_together};

pub const EXACT: Precision = Precision { dtype: DType::F32, quantization: None, has_int8_cache: false };

/// The promise is 0.005.
const BOUND: f32 = 1e-3;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

#[derive(Deserialize)]
pub struct Fixture {
    /// An adapter's folder has the same.
    #[serde(skip)]
    pub name: String,
    /// The checkpoint, which for an adapter is its base. By default it has the same name.
    #[serde(default)]
    pub model: String,
    /// In place of the checkpoint's own.
    config: Option<serde_json::Value>,
    pub cases: Vec<Case>,
}

pub struct Model {
    pub engine: Engine,
    pub config: ModelConfig,
    checkpoint: Checkpoint,
}

impl Fixture {
    pub fn read(name: &str) -> Self {
        let fixture = serde_json::from_slice(&fs::read(root().join(format!("{name}.json"))).unwrap());
        let fixture: Self = fixture.unwrap();
        let model = if fixture.model.is_empty() { name.to_owned() } else { fixture.model };
        Self { name: name.to_owned(), model, ..fixture }
    }

    pub fn all_in(folder: &str) -> Vec<Self> {
        let names = root().join(folder).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let names =
            names.filter_map(|name| Some(format!("{folder}/{}", name.to_str()?.strip_suffix(".json")?)));
        let mut names: Vec<_> = names.collect();
        names.sort();
        names.iter().map(|name| Self::read(name)).collect()
    }

    pub fn start(&self, device: DeviceChoice, precision: Precision) -> Model {
        let source = Source::find(root().join(&self.model).to_str().unwrap()).unwrap();
        let config = match &self.config {
            None => source.config(),
            Some(json) => {
                let folder =
                    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{device:?}")).join(&self.name);
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join("config.json"), json.to_string()).unwrap();
                ModelConfig::read(&folder)
            }
        };
        let checkpoint = source.checkpoint().unwrap();
        let config = config.unwrap().fitted_to(&checkpoint).unwrap();
        let config = config.with_draft_head(&checkpoint).unwrap_or(config);
        let backend = Backend::open(device, Some(1)).unwrap();
        let (is_gpu, max_context) = (backend.is_gpu(), Some(OPTIONS.limits.max_context));
        let request = MemoryRequest {
            is_gpu,
            free_bytes: 8 << 30,
            host_bytes: 8 << 30,
            precision,
            kv_bytes: None,
            max_context,
        };
        let plan = MemoryPlan::new(&config, request).unwrap();
        let decoder = Decoder::load(&backend, precision, &config, &checkpoint, &plan).unwrap();
        let options =
            EngineOptions { num_blocks: OPTIONS.num_blocks * config.cache.groups().len(), ..OPTIONS };
        Model { engine: Engine::start(decoder, options).unwrap(), config, checkpoint }
    }

    /// How far the logprobs of the cases' whole texts are from the reference's.
    pub fn mean_error(&self, engine: &Engine, adapter: Option<Arc<Adapter>>) -> f32 {
        let score = |case: &Case| EngineRequest {
            prompt: [&case.prompt[..], &case.tokens].concat(),
            prompt_logprobs: true,
            max_tokens: 0,
            adapter: adapter.clone(),
            ..greedy(case)
        };
        let got =
            run_together(engine, self.cases.iter().map(score)).into_iter().flat_map(|it| it.prompt_logprobs);
        let expected: Vec<_> =
            self.cases.iter().flat_map(|it| it.prompt_logprobs.iter().chain(&it.logprobs)).collect();
        let errors: Vec<_> = got.zip(&expected).map(|(got, &it)| (got.logprob - it).abs()).collect();
        assert_eq!(errors.len(), expected.len());
        errors.iter().sum::<f32>() / errors.len() as f32
    }
}

impl Model {
    pub fn read_adapter(&self, fixture: &Fixture) -> Result<AdapterWeights, ModelError> {
        let settings = AdapterConfig::read(&root().join(&fixture.name)).unwrap();
        AdapterWeights::read(&settings, &self.config, &self.checkpoint)
    }

    pub fn adapter(&self, fixture: &Fixture) -> Arc<Adapter> {
        let weights = self.read_adapter(fixture).unwrap_or_else(|error| panic!("{}: {error}", fixture.name));
        self.engine.load_adapter(weights).unwrap()
    }
}

/// Runs every case alone, and then all in one batch.
fn assert_matches(engine: &Engine, fixtures: &[(&Fixture, Option<Arc<Adapter>>)]) {
    // Case by case, so that neighbours in the batch have different adapters.
    let cases =
        (0..3).flat_map(|index| fixtures.iter().filter_map(move |it| Some((it, it.0.cases.get(index)?))));
    let cases: Vec<_> = cases.collect();
    let requests = || {
        let requests = cases
            .iter()
            .map(|((_, adapter), case)| EngineRequest { adapter: adapter.clone(), ..greedy(case) });
        requests.map(|request| EngineRequest { prompt_logprobs: true, ..request })
    };
    let alone: Vec<Reply> = requests().flat_map(|request| run_together(engine, [request])).collect();
    for replies in [alone, run_together(engine, requests())] {
        assert_eq!(replies.len(), cases.len());
        for (((fixture, _), case), reply) in cases.iter().zip(replies) {
            let error = largest_error(&reply.prompt_logprobs, &case.prompt_logprobs);
            assert!(error < BOUND, "{}: a prompt's logprob is off by {error}", fixture.name);
            assert_eq!(reply.tokens, case.tokens, "{}", fixture.name);
            let error = largest_error(&reply.logprobs, &case.logprobs);
            assert!(error < BOUND, "{}: a logprob is off by {error}", fixture.name);
        }
    }
}

pub fn assert_family(fixture: &Fixture, device: DeviceChoice) {
    let Model { engine, config, .. } = fixture.start(device, EXACT);
    assert_matches(&engine, &[(fixture, None)]);
    // A layer with a window resumes from its last blocks alone, and a recurrent one from before the reply's opening.
    let num_recomputed = if config.delta_heads().is_some() { 8 } else { 1 };
    for case in &fixture.cases {
        let [_, reply] = [(); 2].map(|()| run_together(&engine, [greedy(case)]).remove(0));
        let cached = [num_recomputed, 1].map(|num_left| case.prompt.len().saturating_sub(num_left) / 16 * 16);
        assert!((cached[0]..=cached[1]).contains(&reply.num_cached_tokens), "{}", fixture.name);
        let error = largest_error(&reply.logprobs, &case.logprobs);
        assert!(error < BOUND, "{}: after a cache hit a logprob is off by {error}", fixture.name);
    }
}

/// Serves each base with all its adapters. Gives their number.
pub fn assert_adapters(device: DeviceChoice) -> usize {
    let (adapters, mut count) = (Fixture::all_in("adapters"), 0);
    for base in [
        "qwen2",
        "mistral",
        "phi3",
        "gemma3-vision",
        "qwen3-moe",
        "granitemoe",
        "qwen3.5-vision",
        "qwen3.5-moe",
        "gpt-oss",
        "gemma4-small",
        "gemma4-experts",
    ]
    .map(|it| Fixture::read(&format!("families/{it}")))
    {
        let model = base.start(device, EXACT);
        let own = adapters.iter().filter(|adapter| adapter.model == base.model);
        let mut served: Vec<_> = own.map(|fixture| (fixture, Some(model.adapter(fixture)))).collect();
        count += served.len();
        served.insert(1, (&base, None));
        assert_matches(&model.engine, &served);
    }
    count
}

/// The kernels and the reference both round a product's inputs to 8 bits, and a near tie may fall either way.
pub fn assert_blocks(device: DeviceChoice, bound: f32) {
    let (base, dora) = (Fixture::read("gguf/blocks"), Fixture::read("gguf/blocks-dora"));
    let model = base.start(device, EXACT);
    for (fixture, adapter) in [(&base, None), (&dora, Some(model.adapter(&dora)))] {
        let error = fixture.mean_error(&model.engine, adapter);
        assert!(error < bound, "{}: logprobs are off by {error} on average", fixture.name);
    }
    let without = dora.mean_error(&model.engine, None);
    assert!(without > 0.2, "the adapter must matter, but changes logprobs by {without}");

    let packed = Fixture::all_in("packed");
    assert_eq!(packed.len(), 8);
    for fixture in packed.into_iter().chain(["gguf/blocks-tables", "gguf/blocks-mxfp4"].map(Fixture::read)) {
        let error = fixture.mean_error(&fixture.start(device, EXACT).engine, None);
        assert!(error < bound, "{}: logprobs are off by {error} on average", fixture.name);
    }
}

/// Each head has learnt its cases' replies, by `scripts/reference/draft_heads.py`.
pub fn assert_draft_heads(device: DeviceChoice) {
    let fixtures = Fixture::all_in("drafts");
    assert_eq!(fixtures.len(), 3);
    for fixture in fixtures {
        let Model { engine, config, .. } = fixture.start(device, EXACT);
        assert!(config.has_draft_head(), "{}", fixture.name);
        let share_foreseen = |requests: Vec<(&Case, EngineRequest)>| {
            let (before, (cases, requests)): (_, (Vec<_>, Vec<_>)) =
                (engine.stats(), requests.into_iter().unzip());
            let replies = run_together(&engine, requests);
            for (case, reply) in cases.iter().zip(&replies) {
                assert_eq!(reply.tokens, case.tokens, "{}", fixture.name);
                assert!(largest_error(&reply.logprobs, &case.logprobs) < BOUND, "{}", fixture.name);
            }
            let after = engine.stats();
            let num_accepted = after.num_accepted_draft_tokens - before.num_accepted_draft_tokens;
            (num_accepted as f32 / (after.num_generated_tokens - before.num_generated_tokens) as f32, replies)
        };
        // Three guesses a step would foresee 3 tokens of 4. A head stops at the end of a sequence's last block.
        let (together, _) = share_foreseen(fixture.cases.iter().map(|case| (case, greedy(case))).collect());
        assert!(together > 0.6, "{}: {together}", fixture.name);

        // A prompt that was only scored leaves the head's keys and values, and no reply to recall.
        engine.clear_cache();
        let case = &fixture.cases[1];
        run_together(&engine, [EngineRequest { max_tokens: 0, ..greedy(case) }]);
        let (resumed, replies) = share_foreseen(vec![(case, greedy(case))]);
        assert!(replies[0].num_cached_tokens > 0 && resumed > 0.6, "{}: {resumed}", fixture.name);
        println!("{}: {together} and {resumed} of the tokens were foreseen", fixture.name);
    }
}
