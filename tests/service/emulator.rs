//! The stand-in for NVIDIA's driver, which these tests use even on a machine with a GPU.

use std::{process::Command, sync::LazyLock};

/// The folder of a copy of the driver that no other test has loaded.
static DRIVER: LazyLock<String> = LazyLock::new(|| {
    let mut run = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/run"));
    run.args(["printenv", "LD_LIBRARY_PATH"]);
    let output = run.env("CARGO_TARGET_DIR", env!("CARGO_TARGET_TMPDIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
});

/// `gpus` is as `tests/emulator/driver.cpp` describes it.
pub fn emulate(gpus: &str, command: &mut Command) {
    command.env("LD_LIBRARY_PATH", &*DRIVER).env("EMULATED_GPUS", gpus);
    for name in ["CUDA_VISIBLE_DEVICES", "PROOFD_BACKEND"] {
        command.env_remove(name);
    }
}
