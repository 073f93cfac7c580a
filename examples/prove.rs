//! Proves the request on standard input with no service, and prints the proof in hex:
//!
//! ```sh
//! proofd sample --kind window_post | FIL_PROOFS_PARAMETER_CACHE=keys cargo run --release --example prove
//! ```

use std::io::{self, Read};

use proofd::{Device, Keys, Prover};

fn main() -> anyhow::Result<()> {
    let mut request = Vec::new();
    io::stdin().read_to_end(&mut request)?;

    let mut prover = Prover::open(Keys::Development, Device::Cpu { memory_limit: 4 << 30 })?;
    println!("{}", hex::encode(prover.prove(&request)?));
    Ok(())
}
