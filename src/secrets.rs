//! What a message may show of text that might hold a secret.

/// Masks a URL's user, password and query. The URL need not be valid: a password may hold any character
/// unescaped, so everything up to the last `@` goes.
pub fn masked_url(url: &str) -> String {
    let is_scheme = |scheme: &str| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let scheme = url.split_once("://").filter(|(scheme, _)| is_scheme(scheme));
    let (scheme, rest) = url.split_at(scheme.map_or(0, |(scheme, _)| scheme.len() + "://".len()));
    let query = rest.find('?').unwrap_or(rest.len());
    let end = if query < rest.len() { "?***" } else { "" };
    match rest.rfind('@') {
        Some(at) if at > query => format!("{scheme}***"),
        Some(at) => format!("{scheme}***{}{end}", &rest[at..query]),
        None => format!("{scheme}{}{end}", &rest[..query]),
    }
}

/// Whether an unknown key of the settings looks like a name, and so may be quoted. Any other may be a
/// secret in the wrong place.
pub fn is_name(key: &str) -> bool {
    key.len() <= 24 && key.bytes().all(|byte| byte.is_ascii_lowercase() || b"_-.".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_only_what_is_no_secret() {
        for (url, shown) in [
            ("http://host:1/path", "http://host:1/path"),
            ("https://user:a@b/c#d@host/path", "https://***@host/path"),
            ("user:a://b@host", "***@host"),
            ("http://host/?key=a", "http://host/?***"),
            ("postgres://user:a?b@host", "postgres://***"),
            ("postgres://host?password=a@b", "postgres://***"),
        ] {
            assert_eq!(masked_url(url), shown);
        }
    }
}
