//! What the kernels are asked to do, as plain data. It knows no device, so every device's kernels can read it.

mod activity;
mod attention;
mod delta;
mod device;
mod experts;
pub(crate) mod ggml;
mod layers;
mod logprobs;
mod precision;
mod sampling;
mod source;
mod step;
mod tiles;

pub use activity::Activity;
pub(crate) use attention::Rotation;
pub use attention::{Attention, Heads, Projections};
pub use delta::{CONVOLUTION_WIDTH, DeltaHeads, MAX_UNSETTLED, StateChange, StateCounts, StateStep};
pub(crate) use delta::{DeltaWeights, LENGTH_EPS, TAIL_LEN};
pub(crate) use device::CUDA_BUILD;
pub use device::{BackendError, DeviceChoice};
pub use experts::{Mixture, Routing};
pub use ggml::{BLOCK_FORMATS, BlockFormat};
pub use layers::{Activation, GateKind, Gates, LowRankPart, Unary};
pub(crate) use layers::{CLAMPED_LIMIT, CLAMPED_SLOPE, LowRankShapes, Norm};
pub use logprobs::{Logprobs, MAX_TOP_LOGPROBS, Query, Scored};
pub use precision::{Precision, Quantization};
pub(crate) use sampling::uniform;
pub use sampling::{Adjustment, Draw, Sampled};
pub(crate) use source::Segment;
pub use source::{Part, Rows, dequantize, quantize};
pub use step::{BLOCK_SIZE, Caches, Coordinates, NO_BLOCK, StepLimits, with_room_for_added_tokens};
pub(crate) use step::{Sequences, Span};
pub use tiles::Tiles;
