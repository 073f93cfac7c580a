//! The body of `POST /proofs`.

use std::borrow::Cow;

use base64::{Engine, display::Base64Display, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{RefOr, Schema},
};

use super::{
    Invalid, Kind, ProofType, Remarks, Statement, Subject,
    fields::{self, SEALED, UNSEALED, required},
    json,
    lists::List,
    parallel,
    porep::Porep,
    post::Post,
    snap::{Commitments, Snap},
};

/// Any vanilla proof is longer than this. In a list of few, each short one is named instead.
const LEAST_PROOF_BYTES: usize = 2048;
const FEW_PROOFS: usize = 4096;

/// A job overtakes those of a lower priority at the next partition, but sealing never overtakes a PoSt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    Low,
    Normal,
    High,
    Critical,
}

/// A whole number, or text.
#[derive(ToSchema, Serialize)]
#[serde(untagged)]
#[expect(dead_code, reason = "only the schema is used")]
enum NumberOrText {
    Number(u64),
    Text(String),
}

/// Text that is borrowed from the body unless it holds an escape.
#[derive(Deserialize, Serialize)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl Text<'_> {
    pub fn base64_of(bytes: &[u8]) -> Self {
        Self(BASE64_STANDARD.encode(bytes).into())
    }
}

/// Bytes, which JSON holds as base64.
pub enum Binary<'a> {
    Base64(Text<'a>),
    Raw(&'a [u8]),
}

impl Binary<'_> {
    /// As it came.
    fn len(&self) -> usize {
        match self {
            Self::Base64(Text(text)) => text.len(),
            Self::Raw(bytes) => bytes.len(),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Binary<'a> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        Text::deserialize(source).map(Self::Base64)
    }
}

impl Serialize for Binary<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Base64(text) => text.serialize(out),
            Self::Raw(bytes) => out.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD)),
        }
    }
}

/// A request for a proof. Fields that its kind does not use are ignored.
#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = ProofRequest)]
pub struct RequestBody<'a> {
    #[serde(deserialize_with = "json::short")]
    pub kind: Kind,
    /// The type's name in `filecoin-proofs-api`, or the chain's number for it.
    #[schema(value_type = NumberOrText, example = "StackedDrg32GiBV1_1")]
    #[serde(deserialize_with = "json::short")]
    pub registered_proof: Value,
    /// A number, or an ID address such as `f01000`. A `snap` needs none.
    #[schema(value_type = Option<NumberOrText>, example = 1000)]
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Value::is_null")]
    pub miner_id: Value,
    /// Needed for `porep`. For `snap` it only labels the job.
    #[schema(value_type = Option<u64>)]
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub sector_number: Option<Value>,
    /// For `porep`: base64 of the JSON of `SealCommitPhase1Output`.
    #[schema(value_type = Option<String>)]
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub vanilla_proof: Option<Text<'a>>,
    /// For a non-interactive `porep`: return the partitions' proofs, as
    /// `seal_commit_phase2_circuit_proofs` does, to aggregate with those of other sectors.
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub circuit_proofs: Option<bool>,
    /// For the other kinds: base64 of upstream's bytes, one for each sector of a PoSt in any order,
    /// or for each partition of a `snap` in order.
    #[schema(value_type = Option<Vec<String>>)]
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub vanilla_proofs: Option<List<Binary<'a>>>,
    /// For a PoSt: 32 bytes in hex. The top two bits are cleared, as on the chain.
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub randomness: Option<String>,
    /// For `window_post`: prove this one partition, from its sectors alone.
    #[schema(value_type = Option<u32>)]
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub partition_index: Option<Value>,
    /// For `snap`: hex or a CID.
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub comm_r_old: Option<String>,
    /// For `snap`: hex or a CID.
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub comm_r_new: Option<String>,
    /// For `snap`: hex or a CID.
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub comm_d_new: Option<String>,
    /// By default `critical` for `winning_post`, `high` for `window_post`, and `normal` otherwise.
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub priority: Option<Priority>,
    /// Among jobs of one priority, the earliest deadline goes first.
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    /// The caller's own id for the request, of up to 255 bytes. It labels the job, and need not be unique.
    #[schema(value_type = Option<String>)]
    #[serde(default, deserialize_with = "json::short", skip_serializing_if = "Option::is_none")]
    pub request_id: Option<Value>,
}

/// A request that has passed every check short of hashing its Merkle paths.
pub struct Request {
    /// Zero for a SnapDeals that names no miner.
    pub miner_id: u64,
    pub subject: Subject,
    pub priority: Priority,
    pub deadline: Option<Timestamp>,
    pub statement: Box<dyn Statement>,
}

impl Request {
    pub fn parse(body: &[u8]) -> Result<Self, Invalid> {
        Self::parse_noting(body, &Remarks::default())
    }

    /// The kind that the start of a body names, if it has got that far. The body may still be invalid.
    pub fn kind_of_head(head: &[u8]) -> Option<Kind> {
        const NAME: &[u8] = br#""kind""#;
        let after_name = &head[memchr::memmem::find(head, NAME)? + NAME.len()..];
        let value = after_name.trim_ascii_start().strip_prefix(b":")?;
        serde_json::Deserializer::from_slice(value).into_iter().next()?.ok()
    }

    pub fn parse_noting(body: &[u8], remarks: &Remarks) -> Result<Self, Invalid> {
        let schema = std::cell::LazyCell::new(RequestBody::schema);
        let ignored = |name: &str| {
            let RefOr::T(Schema::Object(schema)) = &*schema else { return };
            let known: Vec<&str> = schema.properties.keys().map(String::as_str).collect();
            remarks.note_ignored("field", name, &known)
        };
        let body: RequestBody = json::object("the request", body, ignored)?;
        remarks.kind.get_or_init(|| body.kind);
        body.check()
    }
}

impl RequestBody<'_> {
    /// A body with only the two fields that every kind needs.
    pub fn new(kind: Kind, registered_proof: impl ToString) -> Self {
        Self {
            kind,
            registered_proof: registered_proof.to_string().into(),
            miner_id: Value::Null,
            sector_number: None,
            vanilla_proof: None,
            circuit_proofs: None,
            vanilla_proofs: None,
            randomness: None,
            partition_index: None,
            comm_r_old: None,
            comm_r_new: None,
            comm_d_new: None,
            priority: None,
            deadline: None,
            request_id: None,
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it holds only text and numbers")
    }

    pub fn check(&self) -> Result<Request, Invalid> {
        let priority = self.priority.unwrap_or(match self.kind {
            Kind::Porep | Kind::Snap => Priority::Normal,
            Kind::WindowPost => Priority::High,
            Kind::WinningPost => Priority::Critical,
        });
        let (statement, miner_id) = (self.statement()?, self.miner_id()?);
        let subject = Subject::of(self)?;
        Ok(Request { miner_id, subject, priority, deadline: self.deadline, statement })
    }

    fn miner_id(&self) -> Result<u64, Invalid> {
        match Some(&self.miner_id).filter(|miner| !miner.is_null()) {
            None if self.kind == Kind::Snap => Ok(0),
            miner => fields::miner_id(required("miner_id", miner)?),
        }
    }

    fn statement(&self) -> Result<Box<dyn Statement>, Invalid> {
        let proof_type = ProofType::find(self.kind, &fields::text(&self.registered_proof))?;
        let prover_id = fields::prover_id_of(self.miner_id()?);
        if self.partition_index.is_some() && self.kind != Kind::WindowPost {
            return Err(Invalid::Malformed(format!(
                "partition_index is for a WindowPoSt, not a {}",
                self.kind
            )));
        }
        Ok(match self.kind {
            Kind::Porep => {
                let sector = fields::number(
                    "sector_number",
                    required("sector_number", self.sector_number.as_ref())?,
                )?;
                let Text(text) = required("vanilla_proof", self.vanilla_proof.as_ref())?;
                let input = parallel::porep_input(text)?;
                let mut porep = Porep::new(proof_type, prover_id, sector, input)?;
                porep.circuit_proofs = self.circuit_proofs.unwrap_or(false);
                Box::new(porep)
            }
            Kind::Snap => {
                let commitment = |name: &str, text: &Option<String>, codec: u64| {
                    fields::commitment(name, required(name, text.as_ref())?, codec)
                };
                let commitments = Commitments {
                    r_old: commitment("comm_r_old", &self.comm_r_old, SEALED)?,
                    r_new: commitment("comm_r_new", &self.comm_r_new, SEALED)?,
                    d_new: commitment("comm_d_new", &self.comm_d_new, UNSEALED)?,
                };
                Box::new(Snap::new(proof_type, commitments, &self.vanilla_proofs()?)?)
            }
            Kind::WindowPost | Kind::WinningPost => {
                let randomness =
                    fields::randomness(required("randomness", self.randomness.as_ref())?)?;
                let partition = self.partition_index.as_ref().map(|index| {
                    u32::try_from(fields::number("partition_index", index)?)
                        .map_err(|_| Invalid::Malformed("partition_index is not below 2^32".into()))
                });
                Box::new(Post::new(
                    proof_type,
                    prover_id,
                    randomness,
                    partition.transpose()?,
                    &self.vanilla_proofs()?,
                )?)
            }
        })
    }

    fn vanilla_proofs(&self) -> Result<Vec<Vec<u8>>, Invalid> {
        let List(proofs) = required("vanilla_proofs", self.vanilla_proofs.as_ref())?;
        if proofs.is_empty() {
            return Err(Invalid::Malformed("vanilla_proofs is empty".into()));
        }
        // A sector takes memory of its own, however few bytes its vanilla proof has.
        let (count, bytes) = (proofs.len(), proofs.iter().map(Binary::len).sum::<usize>());
        if count > FEW_PROOFS && bytes / count < LEAST_PROOF_BYTES {
            let why = format!("vanilla_proofs has {count} items, too short to be vanilla proofs");
            return Err(Invalid::Malformed(why));
        }
        let decode = |(index, proof): (usize, &Binary)| match proof {
            Binary::Base64(Text(text)) => fields::base64(&format!("vanilla_proofs[{index}]"), text),
            Binary::Raw(bytes) => Ok(bytes.to_vec()),
        };
        proofs.iter().enumerate().map(decode).collect()
    }
}
