//! Random changes to an input.

use rand::{Rng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

pub fn change_bytes(bytes: &mut Vec<u8>, rng: &mut ChaCha8Rng) {
    // Lengths, tags and indices are small numbers, which hashes hardly ever hold.
    let small = |&at: &usize| bytes[at..at + 4].iter().filter(|&&byte| byte == 0).count() >= 3;
    let numbers: Vec<usize> = (0..bytes.len() - 8).filter(small).collect();
    let at = match numbers.choose(rng) {
        Some(&number) if rng.gen_bool(0.6) => number,
        _ => rng.gen_range(0..bytes.len() - 8),
    };
    let edge = *[0, 1, 2, 7, 8, 1 << 16, 1 << 24, 1 << 31, u32::MAX.into(), 1 << 63, u64::MAX]
        .choose(rng)
        .unwrap();
    let end = rng.gen_range(at..bytes.len().min(at + 700));
    match rng.gen_range(0..7) {
        0 => bytes[at] ^= 1 << rng.gen_range(0..8),
        1 | 2 => bytes[at..at + 8].copy_from_slice(&edge.to_le_bytes()),
        3 => bytes[at..at + 4].copy_from_slice(&(edge as u32).to_be_bytes()),
        4 => bytes.truncate(at),
        5 => drop(bytes.drain(at..end)),
        _ => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
    }
}

fn change_json(value: &mut Value, rng: &mut ChaCha8Rng) {
    let deeper = rng.gen_bool(0.85);
    match value {
        Value::Array(items) if !items.is_empty() => match (rng.gen_range(0..items.len()), deeper) {
            (at, true) => change_json(&mut items[at], rng),
            (at, false) if rng.r#gen() => items.push(items[at].clone()),
            (at, false) => items.truncate(at),
        },
        Value::Object(fields) if deeper && !fields.is_empty() => {
            let largest =
                fields.keys().position(|name| name == "vanilla_proofs").filter(|_| rng.r#gen());
            let at = largest.unwrap_or(rng.gen_range(0..fields.len()));
            change_json(fields.values_mut().nth(at).unwrap(), rng)
        }
        _ => {
            let number = json!(rng.gen_range(0..20));
            let others = json!([
                number,
                number,
                number,
                -1,
                0.5,
                u32::MAX,
                u64::MAX,
                null,
                "",
                "f0",
                [],
                {},
                vec![0; 9000]
            ]);
            *value = others.as_array().unwrap().choose(rng).unwrap().clone();
        }
    }
}

/// Half of the time, if the input is JSON, the same with one value changed.
pub fn changed_json(input: &[u8], rng: &mut ChaCha8Rng) -> Option<Vec<u8>> {
    let mut value = rng.r#gen::<bool>().then(|| serde_json::from_slice(input).ok())??;
    change_json(&mut value, rng);
    Some(value.to_string().into())
}
