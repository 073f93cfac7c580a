//! Names the commit, generates the gRPC messages and, with the `cuda` feature, compiles the kernels into two fat binaries.
//!
//! `kernels.fatbin` has machine code for each architecture, and PTX for later cards that have none.
//! `turing.fatbin` has only Turing's PTX, which the driver can compile for every supported card.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::{Child, Command},
};

#[allow(dead_code, reason = "the back end uses the rest")]
#[path = "src/backend/cuda/abi.rs"]
mod abi;

/// What `abi` needs of blstrs's scalar: its size.
type Scalar = [u64; 4];

/// Turing, both Amperes, Ada, Hopper and Blackwell, of which a build takes those that its nvcc
/// offers: 110 needs CUDA 13.
const ARCHITECTURES: [&str; 8] = ["75", "80", "86", "89", "90", "100", "110", "120"];
/// The kernels use no instruction that is later than this architecture's.
const AMPERE: u32 = 80;

struct Nvcc(String);

impl Nvcc {
    fn missing(&self, error: std::io::Error) -> ! {
        panic!("the `cuda` feature needs nvcc on PATH or in NVCC: {}: {error}", self.0)
    }

    fn ask(&self, flag: &str) -> String {
        let output = Command::new(&self.0).arg(flag).output();
        let output = output.unwrap_or_else(|error| self.missing(error));
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "`{} {flag}` failed: {errors}", self.0);
        String::from_utf8_lossy(&output.stdout).into()
    }

    /// The toolkit's major and minor numbers, from "release 12.8, V12.8.93".
    fn release(&self) -> Option<(u32, u32)> {
        let text = self.ask("--version");
        let (major, minor) = text.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
        major.parse().ok().zip(minor.parse().ok())
    }

    fn architectures(&self) -> Vec<String> {
        let asked = env::var("PROOFD_CUDA_ARCHS").unwrap_or_default();
        if !asked.trim().is_empty() {
            return asked.split(',').map(|sm| sm.trim().into()).collect();
        }
        let offered = self.ask("--list-gpu-code");
        let is_offered = |sm: &&str| offered.lines().any(|code| code.trim() == format!("sm_{sm}"));
        ARCHITECTURES.into_iter().filter(is_offered).map(String::from).collect()
    }

    fn start(
        &self,
        source: &Path,
        targets: impl IntoIterator<Item = String>,
        fatbin: &Path,
    ) -> Child {
        let mut command = Command::new(&self.0);
        command.args(["-std=c++17", "-fatbin", "--threads=0", "-Werror=all-warnings"]);
        command.args(targets).arg("-Icuda").arg(source).arg("-o").arg(fatbin);
        command.spawn().unwrap_or_else(|error| self.missing(error))
    }
}

/// The compute capability of an architecture such as `90` or `90a`.
fn capability(sm: &str) -> u32 {
    let number = sm.trim_end_matches(char::is_alphabetic).parse();
    number.unwrap_or_else(|_| panic!("PROOFD_CUDA_ARCHS has {sm:?}, and takes a list like 80,90"))
}

fn machine_code(sm: &str) -> String {
    // Ampere and Ada share their PTX, which is then made once.
    let source = if sm == "86" || sm == "89" { "80" } else { sm };
    format!("-gencode=arch=compute_{source},code=sm_{sm}")
}

fn ptx(capability: u32) -> String {
    format!("-gencode=arch=compute_{capability},code=compute_{capability}")
}

/// protox reads the file, so a build needs no `protoc`.
fn generate_messages() -> Result<(), Box<dyn Error>> {
    const PROTO: &str = "src/api/grpc/engine.proto";
    println!("cargo::rerun-if-changed={PROTO}");
    let mut compiler = protox::Compiler::new(["src/api/grpc"])?;
    compiler.include_source_info(true).open_file(PROTO)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("cuzk.v1.bin"), compiler.encode_file_descriptor_set())?;
    let descriptors = compiler.file_descriptor_set();
    // Vanilla proofs are then slices of the message, and not copies.
    Ok(prost_build::Config::new().bytes([".cuzk.v1.SubmitRequest"]).compile_fds(descriptors)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        compile_kernels();
    }
    println!("cargo::rustc-env=BUILT_FROM={}", commit().as_deref().unwrap_or("commit unknown"));
    generate_messages()
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

/// The commit that `--version` names. Only the release profile asks git, since the answer would
/// otherwise rebuild the kernels and the tests after every commit.
fn commit() -> Option<String> {
    println!("cargo::rerun-if-env-changed=PROOFD_COMMIT");
    if let Some(given) = env::var("PROOFD_COMMIT").ok().filter(|given| !given.is_empty()) {
        return Some(given);
    }
    let out = PathBuf::from(env::var_os("OUT_DIR")?);
    // That is PROFILE/build/PACKAGE/out. The variable `PROFILE` says `release` for `quick` too.
    if !out.ancestors().nth(3)?.ends_with("release") || !Path::new(".git").exists() {
        return None;
    }
    println!("cargo::rerun-if-changed={}", git(&["rev-parse", "--git-path", "logs/HEAD"])?);
    git(&["rev-parse", "--short", "HEAD"])
}

fn compile_kernels() {
    println!("cargo::rerun-if-changed=cuda");
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=NVCC_APPEND_FLAGS");
    println!("cargo::rerun-if-env-changed=PROOFD_CUDA_ARCHS");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let nvcc = Nvcc(env::var("NVCC").unwrap_or_else(|_| "nvcc".into()));
    let (major, minor) = nvcc.release().expect("`nvcc --version` names a release");
    let architectures = nvcc.architectures();
    let cubins: Vec<_> = architectures.iter().map(|sm| capability(sm)).collect();
    // PTX runs on its own architecture and every later one, so the oldest serves the most cards.
    let oldest = cubins.iter().copied().filter(|&sm| sm >= AMPERE).min();
    let oldest = oldest.map(|sm| if sm < 90 { AMPERE } else { sm });

    let source = out.join("checked_kernels.cu");
    let includes = "#include <cstddef>\n#include \"kernels.cu\"\n";
    fs::write(&source, format!("{includes}{}", abi::assertions())).expect("OUT_DIR is writable");

    let targets = architectures.iter().map(|sm| machine_code(sm)).chain(oldest.map(ptx));
    let compilers = [
        nvcc.start(&source, targets, &out.join("kernels.fatbin")),
        nvcc.start(&source, [ptx(75)], &out.join("turing.fatbin")),
    ];
    let compiled = compilers.map(|mut child| child.wait().is_ok_and(|status| status.success()));
    assert!(compiled == [true; 2], "{} could not compile the kernels", nvcc.0);
    let build = format!(
        "Build {{ toolkit: Release({major}, {minor}), cubins: &{cubins:?}, ptx: {oldest:?} }}"
    );
    fs::write(out.join("build.rs"), build).expect("OUT_DIR is writable");

    // cust asks the linker for libcuda. An empty archive answers it, and
    // src/backend/cuda/driver.rs supplies the functions, so the program starts without a driver.
    fs::write(out.join("libcuda.a"), "!<arch>\n").expect("OUT_DIR is writable");
    println!("cargo::rustc-link-search=native={}", out.display());
}
