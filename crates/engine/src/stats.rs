//! What an engine counts.

/// The state around the last step, and counts since the start. Sequences are choices: a request may have several.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub num_running: usize,
    pub num_waiting: usize,
    pub num_blocks: usize,
    /// Blocks that live sequences hold, not counting those that only the prefix cache keeps.
    pub num_used_blocks: usize,
    pub num_preemptions: u64,
    pub num_steps: u64,
    /// Of the requests that have started, each prompt once.
    pub num_prompt_tokens: u64,
    /// Those of them that came from the prefix cache.
    pub num_cached_tokens: u64,
    pub num_generated_tokens: u64,
    /// Guesses that a step checked.
    pub num_draft_tokens: u64,
    /// Those of them that were right.
    pub num_accepted_draft_tokens: u64,
    /// Generated tokens that a constraint gave without a draw.
    pub num_forced_tokens: u64,
    /// Steps that ran as a CUDA graph.
    pub num_graph_replays: u64,
    /// The [hashes](crate::Adapter::hash) of the adapters that sequences use, each once.
    pub running_adapters: Vec<[u8; 32]>,
    pub waiting_adapters: Vec<[u8; 32]>,
}
