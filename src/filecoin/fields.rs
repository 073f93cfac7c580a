//! A request's fields, in the forms that clients write them.

use std::borrow::Cow;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use cid::{Cid, multihash::Multihash};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Invalid, merkle::Node};

/// The multicodecs of a data commitment and of a replica commitment.
pub const UNSEALED: u64 = 0xf101;
pub const SEALED: u64 = 0xf102;

pub(super) fn malformed(name: &str, problem: impl std::fmt::Display) -> Invalid {
    Invalid::Malformed(format!("{name} {problem}"))
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T, Invalid> {
    value.ok_or_else(|| malformed(name, "is missing"))
}

/// Parses upstream's binary form of a vanilla proof. The error completes a sentence about it.
pub fn binary<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    bincode::deserialize(bytes).map_err(|error| match *error {
        bincode::ErrorKind::Io(_) => "ends early".into(),
        other => format!("is damaged: {other}"),
    })
}

/// Standard base64, with or without padding.
pub(super) const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Standard base64, with or without padding and line breaks.
pub fn base64(name: &str, text: &str) -> Result<Vec<u8>, Invalid> {
    // Looking for line breaks takes as long as decoding, so only a text that fails is searched.
    let decoded = BASE64.decode(text).or_else(|error| {
        match text.bytes().any(|byte| byte.is_ascii_whitespace()) {
            true => BASE64.decode(text.split_ascii_whitespace().collect::<String>()),
            false => Err(error),
        }
    });
    decoded.map_err(|error| malformed(name, format_args!("is not base64: {error}")))
}

pub fn bytes32(name: &str, bytes: &[u8]) -> Result<[u8; 32], Invalid> {
    bytes
        .try_into()
        .map_err(|_| malformed(name, format_args!("is not 32 bytes but {}", bytes.len())))
}

fn hex32(name: &str, text: &str) -> Result<[u8; 32], Invalid> {
    let text = text.trim();
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    bytes32(
        name,
        &hex::decode(digits)
            .map_err(|error| malformed(name, format_args!("is not hex: {error}")))?,
    )
}

/// The chain draws 256 bits and clears the top two, which leaves a field element.
pub fn randomness(text: &str) -> Result<Node, Invalid> {
    hex32("randomness", text).map(Node::truncated)
}

/// Hex, or a CID of the given multicodec.
pub fn commitment(name: &str, text: &str, codec: u64) -> Result<Node, Invalid> {
    let bytes = match Cid::try_from(text.trim()) {
        Ok(cid) if text.trim().starts_with("bag") => {
            if cid.codec() != codec {
                let sort = if codec == SEALED { "a replica" } else { "unsealed data" };
                return Err(malformed(name, format_args!("is a CID, but not of {sort}")));
            }
            bytes32(name, cid.hash().digest())?
        }
        _ => hex32(name, text)?,
    };
    Node::try_from(bytes).map_err(|_| malformed(name, "is not a field element"))
}

/// A replica commitment as the chain shows it.
pub fn replica_cid(comm_r: [u8; 32]) -> String {
    const POSEIDON: u64 = 0xb401;
    Cid::new_v1(SEALED, Multihash::wrap(POSEIDON, &comm_r).expect("32 bytes fit")).to_string()
}

/// A number's digits or a string's text.
pub fn text(value: &Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| value.to_string().into(), |text| text.trim().into())
}

pub fn number(name: &str, value: &Value) -> Result<u64, Invalid> {
    let text = text(value);
    text.parse().map_err(|_| {
        malformed(name, format_args!("is not a whole number from 0 to 2^64 - 1, but `{text:.40}`"))
    })
}

/// A miner's number, from itself or from an ID address.
pub fn miner_id(miner: &Value) -> Result<u64, Invalid> {
    let text = text(miner).to_ascii_lowercase();
    let digits = text.strip_prefix("f0").or(text.strip_prefix("t0")).unwrap_or(&text);
    digits.parse().map_err(|_| {
        malformed(
            "miner_id",
            format_args!("is not a number or an ID address such as f01000, but `{text:.40}`"),
        )
    })
}

pub fn prover_id(miner: &Value) -> Result<[u8; 32], Invalid> {
    miner_id(miner).map(prover_id_of)
}

/// The prover id of a miner: its address's varint payload, padded.
pub fn prover_id_of(id: u64) -> [u8; 32] {
    let mut prover_id = [0; 32];
    let mut buffer = unsigned_varint::encode::u64_buffer();
    let payload = unsigned_varint::encode::u64(id, &mut buffer);
    prover_id[..payload.len()].copy_from_slice(payload);
    prover_id
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_miner_is_a_number_or_an_address() {
        for miner in [json!(1000), json!("1000"), json!("f01000"), json!(" T01000 ")] {
            assert_eq!(prover_id(&miner).unwrap()[..3], [0xe8, 0x07, 0]);
        }
        for miner in [json!(-1), json!(1.5), json!("f1abc"), json!([])] {
            assert!(prover_id(&miner).unwrap_err().to_string().starts_with("miner_id"));
        }
    }

    #[test]
    fn randomness_loses_its_top_two_bits() {
        for (last, masked) in [("40", 0), ("FF", 0x3f)] {
            let node = randomness(&format!("0x{}{last}", "11".repeat(31))).unwrap();
            assert_eq!(node.bytes()[30..], [0x11, masked]);
        }
    }

    #[test]
    fn a_commitment_is_hex_or_a_cid_of_its_sort() {
        // The data commitment of an empty 2 KiB sector.
        let cid = "baga6ea4seaqpy7usqklokfx2vxuynmupslkeutzexe2uqurdg5vhtebhxqmpqmy";
        let hex = "fc7e928296e516faade986b28f92d44a4f24b935485223376a799027bc18f833";
        assert_eq!(
            commitment("c", cid, UNSEALED).unwrap(),
            commitment("c", hex, UNSEALED).unwrap()
        );
        assert_eq!(
            commitment("c", cid, SEALED).unwrap_err().to_string(),
            "c is a CID, but not of a replica"
        );
        assert_eq!(
            commitment("c", &"ff".repeat(32), SEALED).unwrap_err().to_string(),
            "c is not a field element"
        );
    }

    #[test]
    fn base64_may_be_wrapped_or_unpadded() {
        for text in ["cHJvb2Zkcw==", "cHJvb2Zkcw", "cHJv\r\nb2Zkcw==\n"] {
            assert_eq!(base64("v", text).unwrap(), b"proofds");
        }
    }
}
