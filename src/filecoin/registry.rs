//! Proof kinds, sector sizes, and the names and chain numbers of registered proof types.

use std::fmt;

use clap::ValueEnum;
use filecoin_proofs_api::{RegisteredPoStProof, RegisteredSealProof, RegisteredUpdateProof};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::ToSchema;

use super::Invalid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Kind {
    Porep,
    Snap,
    WindowPost,
    WinningPost,
}

impl Kind {
    /// Whether this is a proof of spacetime. The other kinds are sealing.
    pub fn is_post(self) -> bool {
        match self {
            Self::Porep | Self::Snap => false,
            Self::WindowPost | Self::WinningPost => true,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Porep => "PoRep",
            Self::Snap => "SnapDeals",
            Self::WindowPost => "WindowPoSt",
            Self::WinningPost => "WinningPoSt",
        })
    }
}

/// In the chain's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, ValueEnum)]
pub enum SectorSize {
    #[value(name = "2KiB")]
    KiB2,
    #[value(name = "8MiB")]
    MiB8,
    #[value(name = "512MiB")]
    MiB512,
    #[value(name = "32GiB")]
    GiB32,
    #[value(name = "64GiB")]
    GiB64,
}

impl SectorSize {
    pub fn bytes(self) -> u64 {
        1 << [11, 23, 29, 35, 36][self as usize]
    }

    /// The number of 32-byte leaves.
    pub fn nodes(self) -> usize {
        (self.bytes() / 32) as usize
    }
}

impl fmt::Display for SectorSize {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no size is hidden").get_name())
    }
}

/// Every version of a kind shares one circuit, and so one key, for each sector size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Circuit {
    pub kind: Kind,
    pub size: SectorSize,
}

impl fmt::Display for Circuit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.size, self.kind)
    }
}

/// A registered proof type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProofType {
    pub circuit: Circuit,
    /// An index into its kind's versions.
    version: usize,
}

impl Kind {
    /// What its types' names start with, the chain's first number for them, and their versions.
    /// The chain numbers a version's five sizes together. Go calls WindowPoSt's `V1_2` `V1_1`.
    fn naming(self) -> (&'static str, usize, &'static [&'static str]) {
        const SEALS: &[&str] =
            &["V1", "V1_1", "V1_1_Feat_SyntheticPoRep", "V1_2_Feat_NonInteractivePoRep"];
        match self {
            Self::Porep => ("StackedDrg", 0, SEALS),
            Self::Snap => ("StackedDrg", 0, &["V1"]),
            Self::WinningPost => ("StackedDrgWinning", 0, &["V1"]),
            Self::WindowPost => ("StackedDrgWindow", 5, &["V1", "V1_2"]),
        }
    }

    pub fn types(self) -> impl Iterator<Item = ProofType> {
        (0..self.naming().2.len()).flat_map(move |version| {
            let sizes = SectorSize::value_variants().iter();
            sizes.map(move |&size| ProofType { circuit: Circuit { kind: self, size }, version })
        })
    }
}

impl ProofType {
    /// The version that the network uses for interactive proofs of this circuit.
    pub fn current(circuit: Circuit) -> Self {
        Self {
            circuit,
            version: usize::from(matches!(circuit.kind, Kind::Porep | Kind::WindowPost)),
        }
    }

    /// The type of `kind` with this name or chain number.
    pub fn find(kind: Kind, text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let name = match text.strip_suffix("V1_1") {
            Some(stem) if kind == Kind::WindowPost => format!("{stem}V1_2"),
            _ => text.to_owned(),
        };
        let matches = |found: &Self| {
            text.parse() == Ok(found.number()) || found.to_string().eq_ignore_ascii_case(&name)
        };
        kind.types().find(matches).ok_or_else(|| {
            let example = Self::current(Circuit { kind, size: SectorSize::GiB32 });
            let known = Kind::value_variants().iter().flat_map(|other| other.types()).any(|found| matches(&found));
            let problem = if known { format!("is not a {kind} type") } else { "is unknown".into() };
            let text: String = text.chars().take(80).collect();
            Invalid::Malformed(format!(
                "registered_proof {text:?} {problem}; a {kind} type is a name such as {example}, or a number such as {}",
                example.number()
            ))
        })
    }

    pub fn number(self) -> usize {
        self.circuit.kind.naming().1 + 5 * self.version + self.circuit.size as usize
    }

    fn upstream<T: DeserializeOwned>(self) -> T {
        serde_json::from_value(self.to_string().into())
            .expect("upstream has a type of this name and kind")
    }

    pub(super) fn seal(self) -> RegisteredSealProof {
        self.upstream()
    }

    pub(super) fn update(self) -> RegisteredUpdateProof {
        self.upstream()
    }

    pub fn post(self) -> RegisteredPoStProof {
        self.upstream()
    }
}

impl fmt::Display for ProofType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (prefix, _, versions) = self.circuit.kind.naming();
        write!(f, "{prefix}{}{}", self.circuit.size, versions[self.version])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_upstreams() {
        for &kind in Kind::value_variants() {
            for found in kind.types() {
                let (number, size) = match kind {
                    Kind::Porep => {
                        (found.seal().as_v1_config().porep_id[0].into(), found.seal().sector_size())
                    }
                    Kind::Snap => (found.update() as usize, found.update().sector_size()),
                    _ => (found.post() as usize, found.post().sector_size()),
                };
                assert_eq!(
                    (found.number(), found.circuit.size.bytes()),
                    (number, size.0),
                    "{found}"
                );
                assert_eq!(ProofType::find(kind, &number.to_string()).unwrap(), found);
                assert_eq!(ProofType::find(kind, &found.to_string()).unwrap(), found);
            }
        }
    }

    #[test]
    fn gos_window_post_v1_1_is_v1_2() {
        for text in ["13", "StackedDrgWindow32GiBV1_1"] {
            let found = ProofType::find(Kind::WindowPost, text).unwrap();
            assert_eq!(found.post(), RegisteredPoStProof::StackedDrgWindow32GiBV1_2);
        }
    }
}
