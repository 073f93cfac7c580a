//! The entries of `--devices`, and the GPUs that they name.

use std::{fmt, str::FromStr};

#[cfg(feature = "cuda")]
use anyhow::{Result, bail};

#[cfg(feature = "cuda")]
use crate::backend::cuda::Gpu;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    Number(u32),
    /// The start of a UUID, in the letter case that nvidia-smi shows.
    Uuid(String),
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let is_uuid = |digits: &str| {
            !digits.is_empty() && digits.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
        };
        match text.split_once('-') {
            Some((kind @ ("gpu" | "mig"), digits)) if is_uuid(digits) => {
                Ok(Self::Uuid(format!("{}-{digits}", kind.to_ascii_uppercase())))
            }
            _ => text.parse().map(Self::Number).map_err(
                |_| "a GPU is a number or a UUID, such as 0 or GPU-8932f937; see `nvidia-smi -L`",
            ),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Uuid(start) => start.fmt(f),
        }
    }
}

#[cfg(feature = "cuda")]
impl Selector {
    fn names(&self, gpu: &Gpu) -> bool {
        match self {
            Self::Number(number) => gpu.number == *number,
            Self::Uuid(start) => {
                gpu.identity.as_ref().is_ok_and(|gpu| gpu.id.to_string().starts_with(start))
            }
        }
    }
}

/// The GPU of each selector, or every GPU if there is no selector.
#[cfg(feature = "cuda")]
pub fn select<'a>(selectors: &[Selector], gpus: &'a [Gpu]) -> Result<Vec<&'a Gpu>> {
    let find = |selector: &Selector| {
        let problem = match gpus.iter().filter(|gpu| selector.names(gpu)).collect::<Vec<_>>()[..] {
            [gpu] => return Ok(gpu),
            [] => format!("there is no GPU {selector}"),
            _ => format!("the UUIDs of several GPUs start with {selector}"),
        };
        let seen: Vec<_> = gpus.iter().map(Gpu::to_string).collect();
        bail!("{problem}: the driver sees {}", seen.join(", "))
    };
    match selectors {
        [] => Ok(gpus.iter().collect()),
        _ => selectors.iter().map(find).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_is_a_number_or_the_start_of_a_uuid() {
        for (text, shown) in [(" 1 ", "1"), ("gpu-AB12-c ", "GPU-ab12-c"), ("Mig-0", "MIG-0")] {
            assert_eq!(text.parse::<Selector>().unwrap().to_string(), shown);
        }
        for text in ["", "-1", "all", "GPU-", "GPU-xy", "ab12", "0 1", "4294967296"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[cfg(feature = "cuda")]
    #[test]
    fn selectors_name_one_gpu_each() {
        use crate::backend::cuda::{GpuId, Identity};

        let gpu = |number, start: Option<u128>| {
            let id = start.map(|start| GpuId::Whole(uuid::Uuid::from_u128(start << 112)));
            let identity =
                id.map(|id| Identity { model: "T4".into(), id, capability: 75, memory_bytes: 0 });
            Gpu { number, ordinal: 2 - number, identity: identity.ok_or(anyhow::anyhow!("lost")) }
        };
        let gpus = [gpu(0, Some(0xab12)), gpu(1, None), gpu(2, Some(0xab34))];
        let ordinals = |text: &str| {
            let selectors: Vec<_> = text.split_terminator(',').flat_map(str::parse).collect();
            let chosen = select(&selectors, &gpus).map_err(|error| error.to_string())?;
            Ok::<Vec<_>, String>(chosen.iter().map(|gpu| gpu.ordinal).collect())
        };
        assert_eq!(ordinals("").unwrap(), [2, 1, 0]);
        assert_eq!(ordinals("2,gpu-AB1,0,1").unwrap(), [0, 2, 2, 1]);
        assert_eq!(ordinals("GPU-ab340000-0000-0000-0000-000000000000").unwrap(), [0]);
        for (text, problem) in [
            ("3", "there is no GPU 3"),
            ("MIG-ab12", "there is no GPU MIG-ab12"),
            ("GPU-ab", "the UUIDs of several GPUs"),
        ] {
            let said = ordinals(text).unwrap_err();
            assert!(said.starts_with(problem) && said.contains("GPU 2 (T4, GPU-ab34"), "{said}");
        }
    }
}
