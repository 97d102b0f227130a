//! The engine on the CPU, with real and with small random checkpoints.

mod adapters;
mod lifecycle;
mod parity;
mod sampling;
mod shortcuts;
mod support;

use pavio_engine::{Engine, EngineOptions, EngineRequest};
use pavio_kernels::{DType, DeviceChoice, Precision};

use support::{Reply, run_together};

const EXACT: Precision = Precision { dtype: DType::F32, quantization: None, has_int8_cache: false };

fn exact(model: &str, options: EngineOptions) -> Engine {
    support::start(model, DeviceChoice::Cpu, EXACT, options)
}

fn run(engine: &Engine, request: EngineRequest) -> Reply {
    run_together(engine, [request]).remove(0)
}
