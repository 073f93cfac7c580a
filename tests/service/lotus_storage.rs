//! A mock of a server that holds a Lotus miner's sectors, and the miner's calls for their PoSts.

use std::{collections::HashMap, net::TcpListener, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode},
    routing::{get, post},
};
use filecoin_proofs_api::{PrivateReplicaInfo, RegisteredPoStProof, SectorId, post};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    lotus_miner::{Miner, WORKERS_TOKEN},
    mock::serve_on,
    sealed::cid,
    sector::PROVER,
    support::{decode, encode, sample},
};

/// What a server has of a sector.
#[derive(Clone)]
pub enum Stored {
    /// It gives this vanilla proof, whatever it is asked.
    Proof(Vec<u8>),
    /// Upstream makes the vanilla proof from this cache and replica.
    Files(RegisteredPoStProof, [u8; 32], PathBuf, PathBuf),
    Error(u16, &'static str),
    Hung,
}

#[derive(Default)]
pub struct StorageState {
    pub sectors: HashMap<u64, Stored>,
    /// The body of each request for a vanilla proof.
    pub reads: Vec<Value>,
    /// The status that every request gets.
    pub refusal: Option<u16>,
    /// While this is set, no read ends.
    pub is_held: bool,
}

pub struct Storage {
    pub url: String,
    pub state: Arc<Mutex<StorageState>>,
}

async fn vanilla_proof(state: &Mutex<StorageState>, request: Value) -> (u16, Vec<u8>) {
    let sector = &request["Sector"];
    let number = sector["SectorNumber"].as_u64().unwrap();
    let stored = {
        let mut state = state.lock();
        state.reads.push(request.clone());
        let refusal = state.refusal.map(|status| Stored::Error(status, ""));
        refusal.or(state.sectors.get(&number).cloned())
    };
    while state.lock().is_held {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    match stored.unwrap_or(Stored::Error(500, "path not found\n")) {
        Stored::Proof(proof) => (200, proof),
        Stored::Error(status, text) => (status, text.into()),
        Stored::Hung => std::future::pending().await,
        Stored::Files(proof_type, comm_r, cache, replica) => {
            let leaves: Vec<u64> = serde_json::from_value(sector["Challenge"].clone()).unwrap();
            let replica = PrivateReplicaInfo::new(proof_type, comm_r, cache, replica);
            let proof =
                post::generate_single_vanilla_proof(proof_type, number.into(), &replica, &leaves);
            proof.map_or_else(|error| (500, error.to_string().into()), |proof| (200, proof))
        }
    }
}

impl Storage {
    /// Starts a server, which the miner's index then lists for every sector.
    pub fn of(miner: &Miner) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let own = Self { url: format!("http://{}/remote", listener.local_addr().unwrap()), state };
        let (reader, prober) = (own.state.clone(), own.state.clone());
        let read = async move |headers: HeaderMap, Json(request): Json<Value>| {
            assert_eq!(headers["authorization"], format!("Bearer {WORKERS_TOKEN}"));
            let (status, body) = vanilla_proof(&reader, request).await;
            (StatusCode::from_u16(status).unwrap(), body)
        };
        let stat =
            async move || StatusCode::from_u16(prober.lock().refusal.unwrap_or(200)).unwrap();
        let router = Router::new().route("/remote/vanilla/single", post(read));
        serve_on(listener, router.route("/remote/stat/{id}", get(stat)));
        let copies = &mut miner.state.lock().copies;
        copies.push(json!({"ID": format!("storage-{}", copies.len()), "BaseURLs": [own.url]}));
        own
    }

    pub fn put(&self, sector: u64, stored: Stored) {
        self.state.lock().sectors.insert(sector, stored);
    }

    pub fn reads(&self) -> usize {
        self.state.lock().reads.len()
    }
}

/// A PoSt of miner 1000, as Lotus's Manager sets it out.
pub struct Post {
    pub proof_type: RegisteredPoStProof,
    pub randomness: [u8; 32],
    /// Each sector's number and `comm_r`, in order.
    pub sectors: Vec<(u64, [u8; 32])>,
    /// The sectors that SnapDeals has updated.
    pub updated: Vec<u64>,
    /// Each sector's, if it is from `proofd sample`.
    pub vanilla_proofs: Vec<Vec<u8>>,
}

impl Post {
    /// Puts the sample's sectors on a server.
    pub fn sample(flags: &str, storage: &Storage) -> Self {
        let request = sample(flags);
        let proofs = request["vanilla_proofs"].as_array().unwrap().iter().map(decode);
        let vanilla_proofs: Vec<Vec<u8>> = proofs.collect();
        let sectors = vanilla_proofs.iter().map(|proof| {
            let (number, comm_r): (u64, [u8; 32]) = bincode::deserialize(proof).unwrap();
            storage.put(number, Stored::Proof(proof.clone()));
            (number, comm_r)
        });
        let randomness = hex::decode(request["randomness"].as_str().unwrap()).unwrap();
        Self {
            proof_type: serde_json::from_value(request["registered_proof"].clone()).unwrap(),
            randomness: randomness.try_into().unwrap(),
            sectors: sectors.collect(),
            updated: Vec::new(),
            vanilla_proofs,
        }
    }

    pub fn number(&self, index: usize) -> u64 {
        self.sectors[index].0
    }

    /// Lotus's `PostSectorChallenge` for each sector.
    pub fn challenges(&self) -> Vec<Value> {
        let ids: Vec<SectorId> = self.sectors.iter().map(|sector| sector.0.into()).collect();
        let leaves = post::generate_fallback_sector_challenges(
            self.proof_type,
            &self.randomness,
            &ids,
            PROVER,
        );
        let (leaves, seal) = (leaves.unwrap(), 5 + self.proof_type as u64 % 5);
        let challenge = |&(number, comm_r): &(u64, [u8; 32])| {
            json!({
                "SealProof": seal, "SectorNumber": number, "SealedCID": cid(comm_r, true),
                "Challenge": leaves[&number.into()], "Update": self.updated.contains(&number),
            })
        };
        self.sectors.iter().map(challenge).collect()
    }

    /// The parameters of `GenerateWindowPoSt`.
    pub fn partition(&self, index: usize) -> Value {
        let all = self.challenges();
        let sectors = all.chunks(self.proof_type.sector_count()).nth(index).unwrap();
        json!([self.proof_type as u64, 1000, sectors, index, encode(self.randomness)])
    }

    /// The parameters of `GenerateWinningPoSt`.
    pub fn winning(&self) -> Value {
        json!([self.proof_type as u64, 1000, self.challenges(), encode(self.randomness)])
    }
}
