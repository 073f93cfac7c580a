//! With the `cuda` feature, compiles the kernels into one fat binary.

use std::{env, fs, path::PathBuf, process::Command};

/// Turing, Ampere (whose code Ada runs too), Hopper, and both families of Blackwell.
const ARCHITECTURES: &str = "75,80,90,100,120";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=cuda");
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=NVCC_APPEND_FLAGS");
    println!("cargo::rerun-if-env-changed=PROOFD_CUDA_ARCHS");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let nvcc = env::var("NVCC").unwrap_or_else(|_| "nvcc".into());
    let architectures = env::var("PROOFD_CUDA_ARCHS").unwrap_or_else(|_| ARCHITECTURES.into());

    let mut command = Command::new(&nvcc);
    command.args(["-std=c++17", "-fatbin", "--threads=0", "-Werror=all-warnings"]);
    for sm in architectures.split(',') {
        command.arg(format!("-gencode=arch=compute_{sm},code=sm_{sm}"));
    }
    // The driver compiles the newest architecture's PTX for cards that come later.
    let newest = architectures.rsplit(',').next().unwrap_or_default();
    command.arg(format!("-gencode=arch=compute_{newest},code=compute_{newest}"));
    command.args(["cuda/kernels.cu", "-o"]).arg(out.join("kernels.fatbin"));
    match command.status() {
        Ok(status) => assert!(status.success(), "{nvcc} could not compile the kernels"),
        Err(error) => panic!("the `cuda` feature needs nvcc on PATH or in NVCC: {nvcc}: {error}"),
    }

    // cust asks the linker for libcuda. An empty archive answers it, and
    // src/backend/cuda/driver.rs supplies the functions, so the program starts without a driver.
    fs::write(out.join("libcuda.a"), "!<arch>\n").expect("OUT_DIR is writable");
    println!("cargo::rustc-link-search=native={}", out.display());
}
