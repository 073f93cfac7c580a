//! Times bellperson, on the CPU or with SupraSeal, on the first partitions of a PoRep request.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    io::BufReader,
    path::Path,
    sync::OnceLock,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bellperson::groth16::{self, Proof, VerifyingKey};
use blstrs::{Bls12, Scalar};
use filecoin_proofs::{
    DefaultPieceDomain, DefaultPieceHasher, DefaultTreeDomain, DefaultTreeHasher, MerkleTreeTrait,
    PoRepConfig, SectorShape2KiB, SectorShape32GiB, SectorShape64GiB, SectorShape512MiB,
    VanillaSealProof, parameters::public_params,
};
use log::{LevelFilter, Log, Metadata, Record};
use rand::rngs::OsRng;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::json;
use storage_proofs_core::{
    api_version::ApiVersion, compound_proof::CompoundProof, parameter_cache::Bls12GrothParams,
};
use storage_proofs_porep::stacked::{PublicInputs, StackedCircuit, StackedCompound, Tau};

type Compound<Tree> = StackedCompound<Tree, DefaultPieceHasher>;

#[derive(Deserialize)]
struct Request {
    registered_proof: String,
    vanilla_proof: String,
}

/// What the circuit needs of filecoin-proofs-api's `SealCommitPhase1Output`.
#[derive(Deserialize)]
#[serde(bound = "")]
struct Phase1<Tree: 'static + MerkleTreeTrait> {
    /// One entry, named after the sector size, with the proofs of each partition.
    vanilla_proofs: HashMap<String, Vec<Vec<VanillaSealProof<Tree>>>>,
    comm_r: DefaultTreeDomain,
    comm_d: DefaultPieceDomain,
    replica_id: DefaultTreeDomain,
    seed: [u8; 32],
}

/// Notes when bellperson logs the start and the end of its "prover time", which follows synthesis.
struct ProverTimer {
    start: OnceLock<Instant>,
    end: OnceLock<Instant>,
}

static PROVER_TIMER: ProverTimer = ProverTimer { start: OnceLock::new(), end: OnceLock::new() };

impl Log for ProverTimer {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("bellperson")
    }

    fn log(&self, record: &Record) {
        let message: String = record.args().to_string();
        if message == "starting proof timer" {
            self.start.get_or_init(Instant::now);
        } else if message.starts_with("prover time") {
            self.end.get_or_init(Instant::now);
        }
    }

    fn flush(&self) {}
}

fn main() -> Result<()> {
    log::set_logger(&PROVER_TIMER).expect("this is the only logger");
    log::set_max_level(LevelFilter::Info);
    let args: Vec<String> = env::args().skip(1).collect();
    let (path, dir, count): (&String, &Path, usize) = match args.as_slice() {
        [path, dir] => (path, dir.as_ref(), 1),
        [path, dir, count] => (path, dir.as_ref(), count.parse().context("PARTITIONS")?),
        _ => bail!("usage: groth16 REQUEST.json PARAMS_DIR [PARTITIONS]"),
    };
    let request: Request = serde_json::from_slice(&fs::read(path).context(path.clone())?)?;
    let phase1: Vec<u8> = BASE64_STANDARD.decode(request.vanilla_proof)?;
    match request.registered_proof.as_str() {
        "StackedDrg2KiBV1_1" => run::<SectorShape2KiB>(config(2 << 10, 5), &phase1, dir, count),
        "StackedDrg512MiBV1_1" => run::<SectorShape512MiB>(config(1 << 29, 7), &phase1, dir, count),
        "StackedDrg32GiBV1_1" => run::<SectorShape32GiB>(config(32 << 30, 8), &phase1, dir, count),
        "StackedDrg64GiBV1_1" => run::<SectorShape64GiB>(config(64 << 30, 9), &phase1, dir, count),
        other => bail!("{other} is not a V1_1 PoRep of 2KiB, 512MiB, 32GiB or 64GiB"),
    }
}

/// The PoRep id starts with the proof type's number on chain.
fn config(sector_size: u64, number: u8) -> PoRepConfig {
    let mut porep_id: [u8; 32] = [0; 32];
    porep_id[0] = number;
    PoRepConfig::new_groth16(sector_size, porep_id, ApiVersion::V1_1_0)
}

fn run<Tree>(config: PoRepConfig, phase1: &[u8], dir: &Path, count: usize) -> Result<()>
where
    Tree: 'static + MerkleTreeTrait<Hasher = DefaultTreeHasher>,
{
    let Phase1::<Tree> { vanilla_proofs, comm_r, comm_d, replica_id, seed } =
        serde_json::from_slice(phase1)?;
    let partitions = vanilla_proofs.into_values().next().context("no vanilla proofs")?;
    ensure!((1..=partitions.len()).contains(&count), "PARTITIONS is 1 to {}", partitions.len());
    let setup = public_params::<Tree>(&config)?;
    let tau = Some(Tau { comm_d, comm_r });
    let public = PublicInputs { replica_id, seed: Some(seed), tau, k: None };

    let path = dir.join(config.get_cache_params_path::<Tree>()?.file_name().context("key name")?);
    let file: File = File::open(&path).with_context(|| path.display().to_string())?;
    // A proving key starts with its verifying key.
    let vk: VerifyingKey<Bls12> = VerifyingKey::read(BufReader::new(file))?;

    let start: Instant = Instant::now();
    let key: Bls12GrothParams = load_key(&path)?;
    let key_load_s: f64 = start.elapsed().as_secs_f64();
    eprintln!("loaded the key in {key_load_s:.1} s");

    let start: Instant = Instant::now();
    let circuits: Vec<StackedCircuit<Tree, DefaultPieceHasher>> = (0..count)
        .into_par_iter()
        .map(|k| Compound::<Tree>::circuit(&public, (), &partitions[k], &setup, Some(k)))
        .collect::<Result<_>>()?;
    let proofs: Vec<Proof<Bls12>> = groth16::create_random_proof_batch(circuits, &key, &mut OsRng)?;
    let prove_s: f64 = start.elapsed().as_secs_f64();
    let logged = PROVER_TIMER.start.get().zip(PROVER_TIMER.end.get());
    let (&synthesised, &proved) = logged.context("bellperson did not log its prover time")?;
    let prover_s: f64 = (proved - synthesised).as_secs_f64();

    let pvk = groth16::prepare_verifying_key(&vk);
    let mut verified: bool = proofs.len() == count;
    for (k, proof) in proofs.iter().enumerate() {
        let inputs: Vec<Scalar> =
            Compound::<Tree>::generate_public_inputs(&public, &setup, Some(k))?;
        verified &= groth16::verify_proof(&pvk, proof, &inputs)?;
    }
    let report = json!({
        "prover": if cfg!(feature = "supraseal") { "supraseal" } else { "bellperson-cpu" },
        "partitions": count,
        "key_load_s": key_load_s,
        "prove_s": prove_s,
        "prove_s_per_partition": prove_s / count as f64,
        "synthesis_s": (synthesised - start).as_secs_f64(),
        "prover_s": prover_s,
        "prover_s_per_partition": prover_s / count as f64,
        "verified": verified,
    });
    println!("{report}");
    ensure!(verified, "a proof does not verify");
    Ok(())
}

/// Maps and indexes the key. bellperson decodes its points anew in every batch.
#[cfg(not(feature = "supraseal"))]
fn load_key(path: &Path) -> Result<Bls12GrothParams> {
    Ok(groth16::Parameters::build_mapped_parameters(path.into(), false)?)
}

/// Decodes the key into pinned memory.
#[cfg(feature = "supraseal")]
fn load_key(path: &Path) -> Result<Bls12GrothParams> {
    let path = path.canonicalize()?;
    let key: Bls12GrothParams = Bls12GrothParams::new(path.clone())?;
    // SupraSeal decodes on a thread that its API cannot wait for, which would put the rest of the
    // load into the proof's time. That thread's last act is to unmap the file.
    while fs::read_to_string("/proc/self/maps")?.contains(&*path.to_string_lossy()) {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    Ok(key)
}
