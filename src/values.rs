//! Parses the values of settings, as people type them. No error here quotes a value, since it may be a
//! secret.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use jiff::SignedDuration;

const QUOTES: [char; 7] = ['"', '\'', '`', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}'];
pub const UNEXPANDED: &str =
    "it holds a placeholder such as ${NAME}, which nothing has filled in: give the value itself";

/// The least size that may go without a unit. A smaller bare number was meant in another unit than bytes.
const LEAST_BARE_BYTES: u64 = 1 << 20;

/// Whether the text sets one of the program's variables, as in `MINER_API_INFO=...`.
fn has_assignment(text: &str) -> bool {
    text.match_indices('=').any(|(at, _)| {
        let name = text[..at].rsplit(|c: char| !c.is_ascii_uppercase() && c != '_').next();
        name.is_some_and(|name| name.starts_with("PROOFD_") || name.ends_with("_API_INFO"))
    })
}

/// Whether the whole text is `$NAME`, `%NAME%`, `<NAME>` or `{{ NAME }}`.
pub fn is_placeholder(text: &str) -> bool {
    let is_variable = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let within = |open: &str, close: &str| text.strip_prefix(open)?.strip_suffix(close);
    within("$", "").or(within("%", "%")).is_some_and(is_variable)
        || within("<", ">").or(within("{{", "}}")).is_some()
}

/// Trims a setting's text. Fails if it still has what a shell or a template was to take out: quotes, a
/// variable's name or a placeholder.
pub fn text(text: &str) -> Result<String> {
    let text = text.trim();
    ensure!(
        !text.trim_start_matches(['[', ' ']).starts_with(QUOTES),
        "its quotes were left in: give the value without them"
    );
    ensure!(
        !has_assignment(text),
        "a variable's name was left in: give only what follows the name and its ="
    );
    ensure!(!text.contains("${") && !text.contains("$(") && !is_placeholder(text), UNEXPANDED);
    Ok(text.into())
}

/// Parses a path, in which a leading `~` is the home folder. A path that looks like a slip must exist.
pub fn path(given: OsString) -> Result<PathBuf> {
    let given = PathBuf::from(given);
    let Some(written) = given.to_str() else { return Ok(given) };
    let path = match path_text(written) {
        Ok(text) if text == written => given,
        _ if given.exists() => given,
        tidied => tidied?.into(),
    };
    let Ok(rest) = path.strip_prefix("~") else { return Ok(path) };
    let home = env::home_dir().filter(|home| home.is_absolute());
    Ok(home.context("it starts with ~, and this user has no home folder")?.join(rest))
}

fn path_text(written: &str) -> Result<String> {
    let text = text(written)?;
    ensure!(!text.is_empty(), "it is empty");
    ensure!(!text.split('/').any(is_placeholder), UNEXPANDED);
    ensure!(
        !text.starts_with('~') || Path::new(&text).starts_with("~"),
        "only ~/ stands for a home folder: give the whole path"
    );
    Ok(text)
}

/// Parses a size with its unit. A large number may go without, as Kubernetes gives a container's limit
/// in bytes.
pub fn size(written: &str) -> Result<ByteSize> {
    let text = text(written)?;
    let size: ByteSize = text
        .parse()
        .map_err(|_| anyhow!("it is not a number and a unit, such as 8GiB or 512MiB"))?;
    ensure!(
        size.0 >= LEAST_BARE_BYTES || text.parse::<u64>().is_err(),
        "it has no unit: add one, such as GiB or MiB"
    );
    ensure!(size.0 > 0, "it must be more than zero");
    Ok(size)
}

pub fn duration(text: &str) -> Result<Duration> {
    let parsed = text.trim().parse::<SignedDuration>().and_then(Duration::try_from);
    parsed.context("it is not a time in hours, minutes or seconds, such as 48h or 90s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_only_resembles_a_slip_is_kept() {
        for sound in ["pa$word", "$2b$10$hash", "YWJj==", "[::1]:9830", "http://a/?Q={trace_id}'"] {
            assert_eq!(text(&format!(" {sound}\r\n")).unwrap(), sound);
        }
    }

    #[test]
    fn a_size_needs_a_unit_unless_it_is_plainly_bytes() {
        for (written, bytes) in [(" 8 gib\r", 8 << 30), ("32B", 32), ("34359738368", 32 << 30)] {
            assert_eq!(size(written).unwrap().0, bytes);
        }
        for (written, cause) in
            [("32", "no unit"), ("32768", "no unit"), ("1.5", "a unit"), ("0GiB", "more than zero")]
        {
            assert!(size(written).unwrap_err().to_string().contains(cause), "{written}");
        }
    }

    #[test]
    fn a_path_that_looks_like_a_slip_must_exist() {
        let dir = tempfile::TempDir::new().unwrap();
        let odd = dir.path().join("$HOME");
        assert_eq!(path(odd.clone().into()).unwrap_err().to_string(), UNEXPANDED);
        std::fs::create_dir(&odd).unwrap();
        assert_eq!(path(odd.clone().into()).unwrap(), odd);
        assert_eq!(path("/no/such~/path\r".into()).unwrap(), Path::new("/no/such~/path"));
    }
}
