//! The memory that requests work with, of which each key has a share.

use pavio_runtime::Pool;

use crate::limits::{
    KEPT_BYTES_PER_KEY, PREPARING_BYTES_PER_KEY, RECALLING_BYTES_PER_KEY, RECEIVING_BYTES_PER_KEY,
};

/// In bytes. A request takes from these in this order, so none waits for what a later one holds.
pub struct Memory {
    /// Bodies as they arrive.
    pub receiving: Pool,
    /// From parsing a body until its prompts are tokens.
    pub preparing: Pool,
    /// The stored responses that a request builds on, until it has read them.
    pub recalling: Pool,
    /// What a request keeps until its reply has been sent.
    pub kept: Pool,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            receiving: Pool::for_each_key(RECEIVING_BYTES_PER_KEY, 0),
            preparing: Pool::for_each_key(PREPARING_BYTES_PER_KEY, 1 << 20),
            recalling: Pool::for_each_key(RECALLING_BYTES_PER_KEY, 0),
            kept: Pool::for_each_key(KEPT_BYTES_PER_KEY, 256 << 10),
        }
    }
}
