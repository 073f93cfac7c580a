//! Reads a PoRep's `vanilla_proof` on every thread of the current pool.
//!
//! Nearly all of its JSON is challenges. Skipping over a JSON value costs almost half as much as
//! parsing it, so the challenges are found by the name of their first field instead. Each is parsed
//! by itself, and then the outline: the text with a placeholder for each challenge. That name may
//! also be where no challenge belongs, so the outline's lists must hold just those placeholders.
//!
//! Text that is invalid, or is written in another way, is left to one thread, which reads it from
//! the start. So that thread alone decides what is refused, and with which message.

use base64::Engine;
use memchr::memmem;
use rayon::prelude::*;
use serde_json::value::RawValue;

use super::{
    Invalid, fields, json,
    lists::List,
    porep::{Challenge, Input},
};

const NAME: &str = "vanilla_proof";
/// How much base64 one thread decodes at a time. It is a multiple of four.
const PIECE_BYTES: usize = 256 << 10;
/// A challenge's first field, both as upstream writes it and when the fields are sorted.
const FIRST_FIELD: &[u8] = br#""comm_d_proofs""#;
const PLACEHOLDER: &[u8] = b"{}";
/// These two limit the memory that reading in parallel adds. Both are well above a non-interactive
/// PoRep's.
const MOST_CHALLENGES: usize = 1 << 13;
const MOST_OUTLINE_BYTES: usize = 128 << 10;

/// Parses base64 of the JSON of `SealCommitPhase1Output`.
pub fn porep_input(text: &str) -> Result<Input, Invalid> {
    let bytes = decode(text).map_or_else(|| fields::base64(NAME, text), Ok)?;
    parse(&bytes).map_or_else(|| json::short_strings(NAME, &bytes), Ok)
}

/// `None` unless the text is base64 with no line break.
fn decode(text: &str) -> Option<Vec<u8>> {
    let symbols = text.trim_end_matches('=').len();
    let mut bytes = vec![0; symbols * 3 / 4];
    let (pieces, places) =
        (text.as_bytes().par_chunks(PIECE_BYTES), bytes.par_chunks_mut(PIECE_BYTES / 4 * 3));
    // A piece with padding too early leaves a part of its place unfilled.
    let fills = |(piece, place): (&[u8], &mut [u8])| {
        fields::BASE64.decode_slice(piece, place) == Ok(place.len())
    };
    (pieces.len() == places.len() && pieces.zip(places).all(fills)).then_some(bytes)
}

/// Where each object starts whose first field is a challenge's.
fn starts(bytes: &[u8]) -> Option<Vec<usize>> {
    let brace = |name: usize| Some(bytes[..name].trim_ascii_end().strip_suffix(b"{")?.len());
    let names = memmem::find_iter(bytes, FIRST_FIELD).take(MOST_CHALLENGES + 1);
    let starts: Vec<usize> = names.map(brace).collect::<Option<_>>()?;
    (1..=MOST_CHALLENGES).contains(&starts.len()).then_some(starts)
}

fn parse(bytes: &[u8]) -> Option<Input> {
    let starts = starts(bytes)?;
    let read = |index: usize| {
        let end = starts.get(index + 1).copied().unwrap_or(bytes.len());
        json::leading::<Challenge>(&bytes[starts[index]..end])
    };
    let found: Vec<_> = (0..starts.len()).into_par_iter().map(read).collect::<Option<_>>()?;
    let (challenges, gaps): (Vec<Challenge>, Vec<&[u8]>) = found.into_iter().unzip();

    let head = &bytes[..starts[0]];
    if head.len() + gaps.iter().map(|gap| gap.len()).sum::<usize>() > MOST_OUTLINE_BYTES {
        return None;
    }
    let (mut outline, mut places) = (head.to_vec(), Vec::new());
    for gap in gaps {
        places.push(outline.len());
        outline.extend([PLACEHOLDER, gap].concat());
    }
    let input: Input<&RawValue> = json::short_strings(NAME, &outline).ok()?;
    let partitions = input.vanilla_proofs.values().flat_map(|List(partitions)| partitions);
    let listed = partitions.flat_map(|List(values)| values).map(|value| value.get().as_ptr());
    let are_in_place = listed.eq(places.into_iter().map(|place| outline[place..].as_ptr()));
    are_in_place.then(|| filled(input, challenges))
}

/// Puts the challenges in the places of as many placeholders.
fn filled(outline: Input<&RawValue>, challenges: Vec<Challenge>) -> Input {
    let Input { registered_proof, vanilla_proofs, comm_r, comm_d, replica_id, seed, ticket } =
        outline;
    let mut challenges = challenges.into_iter();
    let mut fill =
        |List(places): List<&RawValue>| List(challenges.by_ref().take(places.len()).collect());
    let vanilla_proofs = vanilla_proofs
        .into_iter()
        .map(|(size, List(partitions))| {
            (size, List(partitions.into_iter().map(&mut fill).collect()))
        })
        .collect();
    Input { registered_proof, vanilla_proofs, comm_r, comm_d, replica_id, seed, ticket }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        filecoin::{Kind, ProofType, sample::Sample},
        fuzz::Target,
    };

    const SMALL: &str = "StackedDrg2KiBV1_1";

    /// A sample's `vanilla_proof`, decoded.
    fn output(proof_type: &str) -> String {
        let request = Sample::new(ProofType::find(Kind::Porep, proof_type).unwrap(), 0).request();
        let request: Value = serde_json::from_slice(&request.unwrap()).unwrap();
        let bytes = BASE64_STANDARD.decode(request[NAME].as_str().unwrap());
        String::from_utf8(bytes.unwrap()).unwrap()
    }

    /// Whether the bytes are read in parallel, after checking that one thread then reads the same.
    #[track_caller]
    fn is_read_in_parallel(bytes: impl AsRef<[u8]>) -> bool {
        let Some(input) = parse(bytes.as_ref()) else { return false };
        let plain: Input = json::short_strings(NAME, bytes.as_ref()).unwrap();
        assert!(bincode::serialize(&input).unwrap() == bincode::serialize(&plain).unwrap());
        true
    }

    #[test]
    fn base64_is_decoded_as_on_one_thread_at_the_edges_of_pieces() {
        let full = PIECE_BYTES / 4 * 3;
        for length in (0..4).chain(2 * full - 3..2 * full + 4) {
            let bytes: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            for text in [BASE64_STANDARD.encode(&bytes), BASE64_STANDARD_NO_PAD.encode(&bytes)] {
                assert!(decode(&text).as_ref() == Some(&bytes), "{length} bytes");
            }
        }
        let piece = "A".repeat(PIECE_BYTES - 4);
        for end in ["AA==AAAA", "AAAA=", "AAAA====", "AAAAA", "AAAAAB", "AA?AAAAA", "AAAAAA==="] {
            let text = format!("{piece}{end}");
            let plain = fields::base64(NAME, &text).unwrap_err().to_string();
            assert_eq!(porep_input(&text).err().unwrap().to_string(), plain, "{end}");
        }
    }

    #[test]
    fn outputs_are_read_in_parallel_as_programs_write_them() {
        assert!(is_read_in_parallel(output("StackedDrg32GiBV1_1")));
        let text = output("StackedDrg2KiBV1_2_Feat_NonInteractivePoRep");
        let sorted: Value = serde_json::from_str(&text).unwrap();
        let saved = format!("\u{feff}{sorted:#}\n").replace('\n', "\r\n");
        assert!([text, sorted.to_string(), saved].iter().all(is_read_in_parallel));
    }

    #[test]
    fn other_valid_outputs_are_left_to_one_thread() {
        let text = output(SMALL);
        let sorted: Value = serde_json::from_str(&text).unwrap();
        let challenge = &sorted["vanilla_proofs"]["StackedDrg2KiBV1"][0][0];
        let with_extra = |value: Value| text.replacen('{', &format!(r#"{{"extra":{value},"#), 1);
        let others = [
            text.replace(r#"{"comm_d_proofs""#, r#"{"first":0,"comm_d_proofs""#),
            text.replacen("comm_d_proofs", r"comm\u005fd_proofs", 1),
            with_extra(challenge.clone()),
            with_extra(json!(vec![0; MOST_OUTLINE_BYTES])),
        ];
        let read = |text: &str| {
            bincode::serialize(&porep_input(&BASE64_STANDARD.encode(text)).unwrap()).unwrap()
        };
        for other in others {
            assert!(!is_read_in_parallel(&other) && read(&other) == read(&text));
        }
    }

    #[test]
    fn invalid_outputs_get_the_error_of_one_thread() {
        let text = output(SMALL);
        // A challenge outside the lists must not stand in for an empty one inside them.
        let mut moved: Value = serde_json::from_str(&text).unwrap();
        let first = &mut moved["vanilla_proofs"]["StackedDrg2KiBV1"][0][0];
        moved["extra"] = std::mem::replace(first, json!({}));
        let long = format!(r#""extra":"{}","comm_r_last_proof""#, "x".repeat(2000));
        let cases = [
            (moved.to_string(), "missing field `comm_d_proofs`"),
            (text.replace(r#""comm_r_last_proof""#, &long), "has a string of over"),
            (text.replace(r#"},{"comm_d_proofs""#, r#"}{"comm_d_proofs""#), "line 1 column"),
            (text.replace(r#""leaf":["#, r#""leaf":[256,"#), "[0][0].comm_d_proofs"),
            (text.replace("ticket", "tick"), "missing field `ticket`"),
            (text[..text.len() - 1].into(), "ends early"),
        ];
        for (text, cause) in cases {
            let plain = json::short_strings::<Input>(NAME, text.as_bytes()).err().unwrap();
            let error = porep_input(&BASE64_STANDARD.encode(text)).err().unwrap().to_string();
            assert!(error == plain.to_string() && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn fuzz_against_one_thread() {
        Target::new(vec![output(SMALL).into()], |bytes| is_read_in_parallel(bytes)).fuzz();
    }
}
