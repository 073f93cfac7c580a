//! The files that providers have, as requests: the `c1.json` that `lotus-bench` saves, and a bare
//! `SealCommitPhase1Output`.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{Invalid, Owner, fields, json, owner::Replica, request::Text};

type Fields<'a> = BTreeMap<String, &'a RawValue>;

fn field<'a, T: serde::Deserialize<'a>>(
    all: &Fields<'a>,
    name: &str,
) -> Result<Option<T>, Invalid> {
    all.get(name).map_or(Ok(None), |raw| json::value(name, raw.get().as_bytes()))
}

/// A number that the file, a flag or both give.
fn agreed(flag: &str, given: Option<u64>, stated: Option<u64>) -> Result<Option<u64>, Invalid> {
    match (given, stated) {
        (Some(given), Some(stated)) if given != stated => {
            Err(Invalid::Inconsistent(format!("{flag} is {given}, but the file says {stated}")))
        }
        _ => Ok(given.or(stated)),
    }
}

fn sector_number(all: &Fields, name: &str, given: Owner) -> Result<Option<u64>, Invalid> {
    let stated = field::<Value>(all, name)?.map(|value| fields::number(name, &value));
    agreed("--sector-number", given.sector_number, stated.transpose()?)
}

fn porep(replica: Replica, known: Owner, vanilla_proof: &str) -> Result<Vec<u8>, Invalid> {
    let (miner_id, sector_number) = replica.owner(known)?;
    let request = json!({
        "kind": "porep", "registered_proof": replica.registered_proof, "miner_id": miner_id,
        "sector_number": sector_number, "vanilla_proof": vanilla_proof,
    });
    Ok(request.to_string().into())
}

/// A request with the numbers that it lacks. All else in it is for the service to judge.
fn completed(all: Fields, given: Owner) -> Result<Vec<u8>, Invalid> {
    let stated = field::<Value>(&all, "miner_id")?.map(|value| fields::miner_id(&value));
    let numbers = [
        ("miner_id", agreed("--miner-id", given.miner_id, stated.transpose()?)?),
        ("sector_number", sector_number(&all, "sector_number", given)?),
    ];
    let numbers = numbers.map(|(name, number)| (name, to_raw_value(&number).expect("it is JSON")));
    let mut all: Fields = all;
    all.extend(numbers.iter().map(|(name, number)| (name.to_string(), &**number)));
    Ok(serde_json::to_vec(&all).expect("it is JSON"))
}

/// The request for a file of any of the three sorts. Errors call it `name`.
///
/// A request is known by its field `kind`, a `c1.json` by `Phase1Out`, and a bare output by `replica_id`.
/// `given` fills in what the file lacks, and is an error where the file says otherwise.
pub fn as_request(name: &str, file: Vec<u8>, given: Owner) -> Result<Vec<u8>, Invalid> {
    let all: Fields = json::value(name, &file)?;
    if all.contains_key("kind") {
        let flagged = given.miner_id.or(given.sector_number).is_some();
        return if flagged { completed(all, given) } else { Ok(file) };
    }
    if let Some(Text(output)) = field(&all, "Phase1Out")? {
        let known = Owner { sector_number: sector_number(&all, "SectorNum", given)?, ..given };
        let replica = json::value("Phase1Out", &fields::base64("Phase1Out", &output)?)?;
        return porep(replica, known, &output);
    }
    if all.contains_key("replica_id") {
        return porep(json::value(name, &file)?, given, &BASE64_STANDARD.encode(&file));
    }
    Err(Invalid::Malformed(format!(
        "{name} is not a request, a c1.json or a C1 output: it has no field kind, Phase1Out or replica_id"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filecoin::{Kind, ProofType, Request, sample::Sample};

    fn read(
        file: &str,
        miner_id: Option<u64>,
        sector_number: Option<u64>,
    ) -> Result<Value, String> {
        let request = as_request("it", file.into(), Owner { miner_id, sector_number });
        let request = request.map_err(|error| error.to_string())?;
        Request::parse(&request).map_err(|error| error.to_string())?;
        Ok(json::value("the request", &request).unwrap())
    }

    /// As Notepad saves it.
    fn saved(value: &Value) -> String {
        format!("\u{feff}{value:#}\n").replace('\n', "\r\n")
    }

    #[test]
    fn every_sort_of_file_gives_the_request() {
        let sample = Sample::new(ProofType::find(Kind::Porep, "5").unwrap(), 0).request().unwrap();
        let request: Value = serde_json::from_slice(&sample).unwrap();
        let (sector, text) =
            (request["sector_number"].as_u64(), request["vanilla_proof"].as_str().unwrap());
        let bare = String::from_utf8(BASE64_STANDARD.decode(text).unwrap()).unwrap();
        let c1 = json!({"SectorNum": sector, "Phase1Out": text, "SectorSize": 2048});
        let mut anonymous = request.clone();
        anonymous.as_object_mut().unwrap().remove("miner_id");

        assert!(read(&saved(&request), None, None).unwrap() == request);
        assert!(read(&saved(&anonymous), Some(1000), sector).unwrap() == request);
        assert!(read(&saved(&c1), None, None).unwrap() == request);
        assert!(read(&bare, None, sector).unwrap() == request);
        let pretty = saved(&serde_json::from_str(&bare).unwrap());
        assert_eq!(read(&pretty, None, sector).unwrap()["miner_id"], 1000);
        let wrapped = format!("{}\r\n{}", &text[..76], &text[76..]);
        let typed = json!({"SectorNum": sector.unwrap().to_string(), "Phase1Out": wrapped});
        assert_eq!(read(&typed.to_string(), None, None).unwrap()["sector_number"], json!(sector));

        let cases = [
            (request.to_string(), Some(7), None, "--miner-id is 7, but the file says 1000"),
            (c1.to_string(), None, Some(0), "--sector-number is 0, but the file says"),
            (r#"{"Phase1Out": "?"}"#.into(), None, None, "Phase1Out is not base64"),
            (r#"{"Phase1Out": "e30="}"#.into(), None, None, "missing field `registered_proof`"),
            (bare.replace("ticket", "tick"), None, sector, "missing field `ticket`"),
            (bare[..999].into(), None, sector, "it is JSON that ends early"),
            ("{}".into(), None, None, "it is not a request, a c1.json or a C1 output"),
        ];
        for (file, miner, sector, cause) in cases {
            let error = read(&file, miner, sector).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
