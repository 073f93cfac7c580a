//! Parses JSON in memory that is bounded by its size, with errors that name the cause.
//!
//! serde's error for a string that it did not expect quotes the string, escaped, which may take six
//! times its bytes. So no long string reaches a field that cannot take one.

use memchr::{memchr, memchr2};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::value::RawValue;

use super::{Invalid, fields::malformed};

/// More than any name, number or commitment takes.
const SHORT_BYTES: usize = 1024;

/// Keeps the start and the end of a message that quotes a value.
fn shortened(message: String) -> String {
    const KEPT: usize = 200;
    if message.len() <= 2 * KEPT {
        return message;
    }
    let (head, tail) =
        (message.floor_char_boundary(KEPT), message.ceil_char_boundary(message.len() - KEPT));
    format!("{}...{}", &message[..head], &message[tail..])
}

/// Text without its byte-order mark. The error says what else the bytes are.
pub fn unmarked<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a [u8], Invalid> {
    match bytes {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=127, 0, _, 0, ..] | [0, 1..=127, 0, ..] => Err(
            malformed(name, "is UTF-16: save it as UTF-8 (in PowerShell, with `-Encoding utf8`)"),
        ),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            Err(malformed(name, "is compressed: unpack it, or post it with its Content-Encoding"))
        }
        _ => Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)),
    }
}

/// The likely cause of a syntax error, which serde's message leaves to be guessed.
fn hint(bytes: &[u8], error: &serde_json::Error) -> String {
    match bytes.trim_ascii_start() {
        [b'{', ..] if error.to_string().starts_with("control character") => {
            "; a string cannot span lines, so make base64 with `base64 -w0`".into()
        }
        [b'{', ..] => String::new(),
        start => {
            let start = String::from_utf8_lossy(&start[..start.len().min(24)]);
            format!("; it starts with {:?}", start.lines().next().unwrap_or_default())
        }
    }
}

/// What follows each string that is not short.
fn after_long_strings(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let text = &rest[memchr(b'"', rest)? + 1..];
            let mut end = memchr2(b'"', b'\\', text)?;
            while text[end] == b'\\' {
                end += 2 + memchr2(b'"', b'\\', text.get(end + 2..)?)?;
            }
            rest = &text[end + 1..];
            if end > SHORT_BYTES {
                return Some(rest.trim_ascii_start());
            }
        }
    })
}

/// Parses an object, after any byte-order mark. An error names `name` and the field inside it.
///
/// Each field of `T` must take any string, or be read by [`short`]. `ignored` gets the names of the
/// fields that `T` does not have.
pub fn object<'a, T: Deserialize<'a>>(
    name: &str,
    bytes: &'a [u8],
    mut ignored: impl FnMut(&str),
) -> Result<T, Invalid> {
    let bytes = braced(name, bytes)?;
    if after_long_strings(bytes).any(|rest| rest.starts_with(b":")) {
        return Err(malformed(
            name,
            format_args!("has a field's name of over {SHORT_BYTES} bytes"),
        ));
    }
    parse(name, bytes, |source| serde_ignored::deserialize(source, |at| ignored(&at.to_string())))
}

/// The same for an object that has no long string anywhere.
pub fn short_strings<'a, T: Deserialize<'a>>(name: &str, bytes: &'a [u8]) -> Result<T, Invalid> {
    let bytes = braced(name, bytes)?;
    if after_long_strings(bytes).next().is_some() {
        return Err(malformed(name, format_args!("has a string of over {SHORT_BYTES} bytes")));
    }
    parse(name, bytes, |source| T::deserialize(source))
}

/// The value that `bytes` start with, and what follows it. `None` if the value is invalid, or if
/// `bytes` have a long string anywhere.
pub(super) fn leading<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, &[u8])> {
    if after_long_strings(bytes).next().is_some() {
        return None;
    }
    let mut values = Source::from_slice(bytes).into_iter();
    Some((values.next()?.ok()?, &bytes[values.byte_offset()..]))
}

/// Any value, from a file of the user's own, whose errors may take any memory.
pub fn value<'a, T: Deserialize<'a>>(name: &str, bytes: &'a [u8]) -> Result<T, Invalid> {
    parse(name, unmarked(name, bytes)?, |source| T::deserialize(source))
}

/// serde would read an array's items as the fields, and quote a string.
fn braced<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a [u8], Invalid> {
    let bytes = unmarked(name, bytes)?;
    match bytes.trim_ascii_start() {
        [b'[', ..] => Err(malformed(name, "is a JSON array, and must be one object")),
        [b'"', ..] => Err(malformed(name, "is a JSON string, and must be an object")),
        _ => Ok(bytes),
    }
}

type Source<'a> = serde_json::Deserializer<serde_json::de::SliceRead<'a>>;

fn parse<'a, T: Deserialize<'a>>(
    name: &str,
    bytes: &'a [u8],
    read: impl FnOnce(&mut Source<'a>) -> serde_json::Result<T>,
) -> Result<T, Invalid> {
    let mut source = Source::from_slice(bytes);
    read(&mut source).and_then(|value| source.end().map(|()| value)).map_err(|error| {
        if error.is_eof() {
            return malformed(name, format_args!("is JSON that ends early ({error})"));
        }
        // Tracking the path would double the time of every good input.
        match serde_path_to_error::deserialize::<_, T>(&mut Source::from_slice(bytes)) {
            Err(tracked) if error.is_data() => {
                let link = if tracked.path().iter().len() == 0 { ":" } else { " at" };
                malformed(name, format_args!("is invalid{link} {}", shortened(tracked.to_string())))
            }
            _ => malformed(name, format_args!("is not JSON: {error}{}", hint(bytes, &error))),
        }
    })
}

/// For a field that should be a number or a short text. An array would take sixteen times its bytes.
pub fn short<'de, D: Deserializer<'de>, T: DeserializeOwned>(source: D) -> Result<T, D::Error> {
    match <&RawValue>::deserialize(source)?.get() {
        nested if nested.starts_with(['[', '{']) => Err(Error::custom("expected a number or text")),
        long if long.len() > SHORT_BYTES => {
            Err(Error::custom(format_args!("it has {} bytes, which is too long", long.len())))
        }
        // A value has no line or column, so the error gets those of the whole text.
        text => serde_json::from_str(text).and_then(serde_json::from_value).map_err(Error::custom),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_strings_are_found_past_escapes() {
        let long = "x".repeat(SHORT_BYTES);
        let text = format!(r#"{{"a\\":"{long}","\"{long}" :"\\{long}\"","b":"{long}{long}"#);
        let found: Vec<u8> = after_long_strings(text.as_bytes()).map(|rest| rest[0]).collect();
        assert_eq!(found, b":,");
        assert_eq!(after_long_strings(br#""\"#).count(), 0);
    }
}
