//! With the `cuda` feature, compiles the files of `src/cuda/kernels` to PTX.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    compile_kernels()?;
    Ok(())
}

/// Finds nvcc and the compute capability as candle does, so that its kernels and ours agree.
#[cfg(feature = "cuda")]
fn compile_kernels() -> Result<(), Box<dyn std::error::Error>> {
    use std::{env, fs, path::PathBuf, process::Command};

    const SOURCES: &str = "src/cuda/kernels";
    println!("cargo::rerun-if-changed={SOURCES}");
    for variable in ["CUDA_COMPUTE_CAP", "CUDA_HOME", "CUDA_ROOT", "NVCC"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let nvcc = cudaforge::CudaToolkit::detect()?.nvcc_path;
    let capability = cudaforge::detect_compute_cap()?.base();
    if capability < 80 {
        return Err(format!(
            "Pavio needs compute capability 80 or more, not {capability} (see docs/cuda.md)"
        )
        .into());
    }

    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let mut sources =
        fs::read_dir(SOURCES)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    sources.sort();
    let (mut modules, mut compilers) = (Vec::new(), Vec::new());
    for source in sources {
        let ptx = out_dir.join(source.strip_prefix(SOURCES)?).with_extension("ptx");
        let mut command = Command::new(&nvcc);
        command
            .args(["--ptx", "-std=c++17", &format!("-arch=compute_{capability}"), "-o"])
            .args([&ptx, &source]);
        compilers.push((command.spawn()?, command));
        modules.push(format!("include_str!({ptx:?})"));
    }
    for (mut compiler, command) in compilers {
        if !compiler.wait()?.success() {
            return Err(format!("{command:?} failed").into());
        }
    }
    fs::write(out_dir.join("modules.rs"), format!("[{}]", modules.join(", ")))?;
    fs::write(
        out_dir.join("compute_capability.rs"),
        format!("Version({}, {})", capability / 10, capability % 10),
    )?;
    Ok(())
}
