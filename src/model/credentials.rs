//! Recognises credentials in variables and in text, so that none is shipped or printed by accident.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::Sha256;

/// Patterns for the tokens of well-known services. Each is a prefix followed by enough characters
/// to rule out an ordinary word.
const TOKEN_PATTERNS: [&str; 12] = [
    "hf_[A-Za-z0-9]{20}",
    "gh[pousr]_[A-Za-z0-9]{20}",
    "github_pat_[A-Za-z0-9_]{20}",
    "glpat-[A-Za-z0-9_-]{20}",
    "pypi-AgE[A-Za-z0-9_-]{20}",
    "nvapi-[A-Za-z0-9_-]{20}",
    "dckr_pat_[A-Za-z0-9_-]{20}",
    "sk-(?:proj-|ant-[a-z0-9]+-)[A-Za-z0-9_-]{20}",
    "sk-[A-Za-z0-9]{32}",
    "xox[abprs]-[0-9]{8}",
    "(?:AKIA|ASIA)[A-Z0-9]{16}",
    "AIza[A-Za-z0-9_-]{35}",
];

/// Words that mark a variable such as `EOS_TOKEN` as a language model's special token, and not as a
/// credential.
const TOKENIZER_WORDS: [&str; 13] = [
    "BOS", "EOS", "EOT", "PAD", "UNK", "SEP", "CLS", "MASK", "STOP", "START", "END", "IMAGE",
    "INSTANCE",
];
/// Words that mark a variable such as `GPG_KEY` as the name of a key and not a secret.
const PUBLIC_KEY_WORDS: [&str; 8] = [
    "GPG", "PGP", "PUB", "PUBLIC", "SIGNING", "CACHE", "APT", "REPO",
];

/// The minimum length of a secret key. A shorter value is more likely a name.
const MIN_KEY_BYTES: usize = 16;

fn compile_regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the regexes are valid literals")
}

/// Returns a description of the credential in `text`, if it holds one.
pub fn find_in_text(text: &str) -> Option<&'static str> {
    // Captures `https` and `me:pw` in `https://me:pw@host`.
    static URL_LOGIN: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(r#"([a-z]*)://([^/ \t\n"']+)@"#));
    // Captures `pw` in `curl -u me:pw`.
    static CURL_PASSWORD: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(r#"curl [^\n;&|]*(?:-u|--user) ["']?[^ :$]+:([^ \n]+)"#));
    // Captures the name and the value in `HF_TOKEN=abcd` or `HF_TOKEN: abcd`.
    static ASSIGNMENT: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(r#"([A-Z][A-Z0-9_]*)(?:=|: +)["']?([^ \t\n"';&|,]+)"#));
    // Matches `Authorization: Bearer` and the like, followed by at least 12 token characters.
    static AUTHORIZATION_HEADER: LazyLock<Regex> = LazyLock::new(|| {
        compile_regex("[Aa]uthorization: *(?:[Bb]earer|[Bb]asic|[Tt]oken) +[A-Za-z0-9._~+/=-]{12}")
    });

    if text.contains("PRIVATE KEY-----\n") {
        return Some("a private key");
    }
    if text.contains('@')
        && URL_LOGIN
            .captures_iter(text)
            .any(|captures| is_secret_login(&captures[1], &captures[2]))
    {
        return Some("a URL with a password");
    }
    if has_token(text) || AUTHORIZATION_HEADER.is_match(text) {
        return Some("a token");
    }
    if ASSIGNMENT
        .captures_iter(text)
        .any(|captures| is_secret_by_name(&captures[1], &captures[2]))
        || CURL_PASSWORD.captures_iter(text).any(|captures| {
            !is_variable_or_placeholder(captures[1].trim_start_matches(['"', '\'']))
        })
    {
        return Some("a token or password");
    }
    None
}

/// Returns whether `text` holds a token of a well-known service. Placeholders such as `hf_xxxx…` do
/// not count.
pub fn has_token(text: &str) -> bool {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(&format!(r"(?-u:\b)(?:{})", TOKEN_PATTERNS.join("|"))));
    TOKEN.find_iter(text).any(|token| {
        // A real token is random, so its last 8 characters are rarely just one or two letters
        // repeated.
        let ending = token.as_str().bytes().rev().take(8);
        let is_placeholder =
            token.as_str().ends_with("EXAMPLE") || ending.collect::<BTreeSet<_>>().len() < 3;
        !is_placeholder
    })
}

/// Returns whether the part of a URL between `://` and the last `@` is a secret. A long user name
/// counts too, because some package indexes accept a token there.
fn is_secret_login(scheme: &str, login: &str) -> bool {
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    if !password.is_empty() {
        return !is_variable_or_placeholder(password);
    }
    scheme.starts_with("http") && user.len() >= MIN_KEY_BYTES && !user.contains(['@', '$'])
}

/// Returns a replacement for a text that holds a credential. It includes a short hash, so that two
/// such texts can still be compared.
pub fn redacted(text: &str) -> String {
    format!("hidden ({})", &Sha256::of(text).short()[..6])
}

/// Returns whether a variable's name or value shows that it holds a credential.
pub fn is_secret_variable(name: &str, value: &str) -> bool {
    is_secret_by_name(name, value) || find_in_text(value).is_some()
}

/// Returns whether a variable's name suggests a secret and its value could be one.
fn is_secret_by_name(name: &str, value: &str) -> bool {
    let is_on_off_value = [
        "", "0", "1", "true", "false", "yes", "no", "on", "off", "none",
    ]
    .contains(&value.to_lowercase().as_str());
    let is_path = ["/", "./", "~/"]
        .iter()
        .any(|start| value.starts_with(start));
    let is_file = [".pem", ".key", ".json", ".txt", ".asc", ".gpg"]
        .iter()
        .any(|ending| value.ends_with(ending));
    if is_file || value.contains("://") {
        return false;
    }
    // An AWS secret key is base64, and so may start with a slash.
    if is_on_off_value
        || is_variable_or_placeholder(value)
        || (is_path && !name.ends_with("SECRET_ACCESS_KEY"))
    {
        return false;
    }
    let name = name.to_uppercase();
    let words: Vec<_> = name.split(['_', '-', '.']).collect();
    match words.as_slice() {
        // A small number, as in `NUM_TOKEN=512`, is a count.
        [.., before, "TOKEN"] => !TOKENIZER_WORDS.contains(before) && value.parse::<u16>().is_err(),
        [.., "API" | "ACCESS" | "SECRET" | "PRIVATE", "KEY"] => true,
        [others @ .., "KEY"] => {
            let is_fingerprint = value
                .bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'F'));
            value.len() >= MIN_KEY_BYTES
                && !is_fingerprint
                && !others.iter().any(|word| PUBLIC_KEY_WORDS.contains(word))
        }
        [
            ..,
            "DB" | "MYSQL" | "ADMIN" | "ROOT" | "USER" | "REDIS" | "SMTP",
            "PASS" | "PWD",
        ] => true,
        [
            ..,
            "TOKEN" | "PAT" | "SECRET" | "PASSWD" | "PASSPHRASE" | "APIKEY" | "AUTHTOKEN",
        ] => true,
        [.., last] => last.ends_with("PASSWORD"),
        [] => false,
    }
}

/// Returns whether the text refers to a value from elsewhere, as `$TOKEN` and `<token>` do.
fn is_variable_or_placeholder(value: &str) -> bool {
    value.starts_with(['$', '`', '<', '{', '[', '%', '\\'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_checked_by_name_and_value() {
        let token = format!("hf_{}", "aB3".repeat(12));
        for (name, value) in [
            ("HF_TOKEN", "abcd"),
            ("ANYTHING", token.as_str()),
            ("wandb_api_key", "0123"),
            ("PGPASSWORD", "postgres"),
            ("KEY", "0123456789abcdef"),
            ("AWS_SECRET_ACCESS_KEY", "/abc+def"),
            ("PIP_INDEX_URL", "https://me:pw@index.example/simple"),
            ("REDIS", "redis://:pw@cache"),
            (
                "PIP_INDEX_URL",
                "https://me@example.com:pw@index.example/simple",
            ),
            (
                "PIP_INDEX_URL",
                "https://0123456789abcdefgh:@index.example/simple",
            ),
            (
                "PIP_INDEX_URL",
                "https://0123456789abcdefgh@index.example/simple",
            ),
            ("DB_PASS", "abc"),
        ] {
            assert!(is_secret_variable(name, value), "{name}");
        }
        for (name, value) in [
            ("HF_TOKEN", ""),
            ("HF_TOKEN", "${OTHER}"),
            ("HF_TOKEN_PATH", "/run/token"),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
            ("TOKENIZERS_PARALLELISM", "false"),
            ("MAX_TOKENS", "4096"),
            ("PAD_TOKEN", "pad"),
            ("GPG_KEY", "A035C8C19219BA821ECEA86B64E628F8D684696D"),
            ("TLS_KEY", "/etc/app/private/server.key"),
            ("SORT_KEY", "name"),
            ("TLS_KEY", "certs/server-private.pem"),
            ("NUM_TOKEN", "512"),
            ("HINT", "hf_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"),
            ("REMOTE", "ssh://git@example.com:22/a.git"),
            (
                "PIP_INDEX_URL",
                "https://me:${PASSWORD}@index.example/simple",
            ),
        ] {
            assert!(!is_secret_variable(name, value), "{name}={value}");
        }
    }

    #[test]
    fn a_script_may_read_a_secret_but_not_contain_one() {
        for script in [
            "HF_TOKEN=abcd get",
            "curl -fs -u me:pw example.com",
            "export DB_PASSWORD='abc'",
            "curl -H 'Authorization: Bearer 0123456789abc'",
        ] {
            assert!(find_in_text(script).is_some(), "{script}");
        }
        for script in [
            "HF_TOKEN=$(cat /run/secrets/token) get",
            "printf 'HF_TOKEN=%s' $(cat /run/secrets/token) | get",
            r#"sh -c "HF_TOKEN=\"$(cat /run/secrets/token)\" get""#,
            "curl -u me:$(cat /run/secrets/password) example.com",
            "ROS_KEY=https://example.com/ros/master/ros; curl $ROS_KEY",
            "KEY=F6ECB3762474EDA9D21B7022871920D1991BC93C; gpg --recv-keys $KEY",
            r#"curl -H "Authorization: Bearer $TOKEN" https://example.com:8443/a@b"#,
            "pip install hf_transfer scikit-learn git+https://example.com/a.git@v1",
        ] {
            assert_eq!(find_in_text(script), None, "{script}");
        }
    }
}
