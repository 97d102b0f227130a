//! Prints the processor's limits as JSON, for the benchmarks to compare with. Each is the median of five.
//!
//! usage: limits [THREADS]

use pavio_kernels::cpu::{Cpu, Isa};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let num_threads = std::env::args().nth(1).map(|count| count.parse()).transpose()?;
    let (cpu, memory) = (Cpu::new(Isa::best(), num_threads)?, vec![1.0; 1 << 28]);
    let median = |measure: &dyn Fn() -> f64| {
        let mut figures = [(); 5].map(|()| measure());
        figures.sort_by(f64::total_cmp);
        figures[2]
    };
    let (flops, bandwidth) =
        (median(&|| cpu.measure_peak_flops()), median(&|| cpu.measure_read_bandwidth(&memory)));
    println!(r#"{{"cpu": "{cpu}", "peak_flops": {flops}, "read_bandwidth": {bandwidth}}}"#);
    Ok(())
}
