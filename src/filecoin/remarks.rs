//! What reading a request finds, besides the request or its fault.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::Kind;

const MOST_IGNORED: usize = 8;
const NAME_CHARS: usize = 40;

#[derive(Default)]
pub struct Remarks {
    /// Known even if the rest of the request is invalid.
    pub kind: OnceLock<Kind>,
    ignored: Mutex<Vec<String>>,
}

/// The known name that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known.map(|name| (strsim::jaro_winkler(word, name), name));
    scored
        .filter(|(score, _)| *score > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

impl Remarks {
    /// Notes a name that is none of the `known` ones of its `sort`.
    pub fn note_ignored(&self, sort: &str, name: &str, known: &[&str]) {
        let ignored = &mut *self.ignored.lock();
        if ignored.len() < MOST_IGNORED {
            let plain =
                |c: char| if c.is_ascii_alphanumeric() || "_-.".contains(c) { c } else { '?' };
            let name: String = name.chars().take(NAME_CHARS).map(plain).collect();
            let near = nearest(&name.to_lowercase(), known.iter().copied());
            let hint = near.map(|near| format!("; did you mean {near}?")).unwrap_or_default();
            ignored.push(format!("the {sort} {name} is unknown, and was ignored{hint}"));
        }
    }

    /// A sentence for each ignored name, in ASCII and without quotes.
    pub fn ignored(&self) -> Vec<String> {
        self.ignored.lock().clone()
    }
}
