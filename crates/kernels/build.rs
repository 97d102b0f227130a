//! With the `cuda` feature, compiles the files of `src/cuda/kernels` to PTX.
//!
//! The PTX is for the oldest card that Pavio supports. The driver compiles it for whichever card there is, so one build
//! serves them all.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

const SOURCES: &str = "src/cuda/kernels";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if cfg!(feature = "cuda") { compile_kernels() } else { Ok(()) }
}

fn compile_kernels() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCES}");
    // It changes with the toolkit.
    println!("cargo::rerun-if-env-changed=CUDA_ROOT");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let mut sources =
        fs::read_dir(SOURCES)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    sources.sort();
    let (mut modules, mut compilers) = (Vec::new(), Vec::new());
    for source in sources {
        let ptx = out_dir.join(source.strip_prefix(SOURCES)?).with_extension("ptx");
        let mut command = Command::new("nvcc");
        command.args(["--ptx", "-std=c++17", "-arch=compute_80", "-o"]).args([&ptx, &source]);
        let compiler =
            command.spawn().map_err(|error| format!("cannot run nvcc: {error} (see docs/cuda.md)"))?;
        compilers.push((compiler, command));
        modules.push(format!("include_str!({ptx:?})"));
    }
    for (mut compiler, command) in compilers {
        if !compiler.wait()?.success() {
            return Err(format!("{command:?} failed").into());
        }
    }
    Ok(fs::write(out_dir.join("modules.rs"), format!("[{}]", modules.join(", ")))?)
}
