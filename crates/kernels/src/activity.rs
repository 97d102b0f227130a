//! Counts what the host asks of a GPU.

/// All zeros on a CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Kernels launched one by one. A product by cuBLAS or candle counts as one, however many it takes.
    pub kernel_launches: u64,
    pub graph_launches: u64,
    /// The kernels that those graphs ran, counted in the same way.
    pub graph_kernels: u64,
    pub uploads: u64,
    pub uploaded_bytes: u64,
    pub downloads: u64,
    pub downloaded_bytes: u64,
    /// The times that the host waited for the card.
    pub syncs: u64,
    /// Tensors taken from the driver's pool.
    pub allocations: u64,
    /// The tensors within those graphs, whose addresses were fixed at the capture.
    pub graph_allocations: u64,
}
