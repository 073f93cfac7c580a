//! The `proofd` program.

use std::process::ExitCode;

#[allow(unsafe_code)]
fn main() -> ExitCode {
    // SAFETY: no thread has started.
    unsafe { proofd::unstable::main() }
}
