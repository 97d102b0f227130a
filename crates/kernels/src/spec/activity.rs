//! Counts what the host asks of a GPU.

/// All zeros on a CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Kernels launched one by one. A product by cuBLAS counts as one, however many it takes.
    pub kernel_launches: u64,
    pub graph_launches: u64,
    /// The kernels that those graphs ran, counted in the same way.
    pub graph_kernels: u64,
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    /// The times that the host waited for the card.
    pub syncs: u64,
    /// The times that memory was taken from the driver.
    pub allocations: u64,
    /// Of the matrices that products read, and of the factors of each adapter in a step.
    pub weight_bytes: u64,
    /// Of the keys and values that each piece of attention covers, as if no layer had a window.
    pub cache_bytes: u64,
    /// The tiles and splits into which attention was cut, which the card runs side by side. Every layer has as many.
    pub attention_pieces: u64,
}
