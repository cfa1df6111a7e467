//! Recognises the files and folders in which programs keep credentials.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::model::credentials::{find_in_text, has_token};

/// Folders that contain credentials. Version control folders count, because they contain the
/// passwords of remotes and every file that was ever committed.
const PRIVATE_FOLDERS: [&str; 7] = [
    ".git",
    ".hg",
    ".svn",
    ".ssh",
    ".gnupg",
    ".aws",
    "legacy_credentials",
];

/// The endings of the paths of credential files.
const CREDENTIAL_PATHS: [&str; 34] = [
    ".azure/accesstokens.json",
    ".azure/msal_token_cache.json",
    ".boto",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".docker/config.json",
    ".dockercfg",
    ".dvc/config.local",
    ".envrc",
    ".git-credentials",
    ".kube/config",
    ".my.cnf",
    ".netrc",
    ".ngc/config",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".streamlit/secrets.toml",
    ".vault-token",
    "_netrc",
    "application_default_credentials.json",
    "gcloud/access_tokens.db",
    "gcloud/credentials.db",
    "gh/hosts.yml",
    "git/credentials",
    "huggingface/stored_tokens",
    "huggingface/token",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
    "kaggle.json",
    "pypoetry/auth.toml",
    "rclone.conf",
];
/// The extensions of key stores and of other files that hold secrets.
const CREDENTIAL_EXTENSIONS: [&str; 6] = ["jks", "keystore", "p12", "pfx", "ppk", "tfstate"];
/// Configuration files that count as credentials only if they hold a login.
const CONFIG_FILES: [&str; 8] = [
    ".condarc",
    ".gitconfig",
    ".gitmodules",
    ".npmrc",
    ".yarnrc.yml",
    "pip.conf",
    "pip.ini",
    "uv.toml",
];
/// Words that mark a `.env` file as a template.
const TEMPLATE_WORDS: [&str; 8] = [
    "example", "examples", "sample", "template", "tmpl", "tpl", "dist", "defaults",
];
/// The suffixes of backup copies.
const BACKUP_SUFFIXES: [&str; 5] = ["~", ".bak", ".backup", ".old", ".orig"];
/// The size above which a file is not searched. A key with its certificate chain is far smaller.
const MAX_SEARCHED_BYTES: u64 = 64 << 10;

fn lowercase_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
}

/// Returns whether the path has the name of a folder that contains credentials. The path need not
/// be a folder, because in a git worktree or submodule `.git` is a file.
pub fn is_private_folder(path: &Path) -> bool {
    let name = lowercase_name(path);
    let is_bare_repository = name.ends_with(".git") && path.join("HEAD").is_file();
    PRIVATE_FOLDERS.contains(&name.as_str()) || is_bare_repository
}

/// Returns whether a regular file holds credentials, going by its name and, if it is small, by its
/// content.
pub fn is_credential_file(path: &Path) -> io::Result<bool> {
    if has_credential_name(path) {
        return Ok(true);
    }
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_SEARCHED_BYTES {
        return Ok(false);
    }
    let mut bytes = Vec::new();
    file.take(MAX_SEARCHED_BYTES).read_to_end(&mut bytes)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let name = lowercase_name(path);
    if CONFIG_FILES.contains(&name.as_str()) {
        // Matches `_authToken=abc`, but not `_authToken=${TOKEN}`, which only refers to a variable.
        let is_npm_login = |line: &str| {
            (line.contains("_auth") || line.contains("npmAuth")) && !line.contains("${")
        };
        // `find_in_text` looks for credentials, such as a password in a URL.
        return Ok(find_in_text(&text).is_some() || text.lines().any(is_npm_login));
    }
    // A private key in DER is a sequence (`0x30`) whose first element is a version of 0 or 1. The
    // length of the sequence is one byte, or `0x82` and two bytes. `2, 1` starts a one-byte
    // integer.
    let is_der_key = matches!(
        bytes[..],
        [0x30, 0x82, _, _, 2, 1, 0 | 1, ..] | [0x30, _, 2, 1, 0 | 1, ..]
    ) && [".key", ".der", ".pk8"]
        .iter()
        .any(|ending| name.ends_with(ending));
    // The whole file is one access token of a well-known service, such as Hugging Face.
    let is_lone_token =
        !text.trim().contains(char::is_whitespace) && text.len() < 256 && has_token(&text);
    Ok(is_der_key || is_lone_token || is_private_key(&name, &text))
}

fn has_credential_name(path: &Path) -> bool {
    let lowercase = path.to_string_lossy().to_lowercase();
    let path = Path::new(
        BACKUP_SUFFIXES
            .iter()
            .find_map(|ending| lowercase.strip_suffix(ending))
            .unwrap_or(&lowercase),
    );
    let name = lowercase_name(path);
    let is_dotenv = name.ends_with(".env")
        || [".env.", ".env-", ".env_"]
            .iter()
            .any(|start| name.starts_with(start));
    if is_dotenv {
        return !name
            .split(['.', '-', '_'])
            .any(|word| TEMPLATE_WORDS.contains(&word));
    }
    CREDENTIAL_PATHS.iter().any(|ending| path.ends_with(ending))
        || path.extension().is_some_and(|extension| {
            CREDENTIAL_EXTENSIONS
                .iter()
                .any(|known| extension == *known)
        })
}

/// Returns whether the file is a private key. Source code and documents that only quote one do not
/// count, because the user's program would break without them.
fn is_private_key(name: &str, text: &str) -> bool {
    if !text.contains("PRIVATE KEY") && !text.contains("AGE-SECRET-KEY-1") {
        return false;
    }
    let start = text.trim_start();
    if start.starts_with('{') {
        // A Google Cloud service account is a JSON file with a `private_key` field.
        let account = serde_json::from_str::<serde_json::Value>(text).unwrap_or_default();
        return account["private_key"].is_string();
    }
    // The openings are those of PEM, of a PKCS #12 export by OpenSSL, and of an `age` key file.
    let is_key_file = [".pem", ".key"].iter().any(|ending| name.ends_with(ending))
        || ["-----BEGIN", "Bag Attributes", "# created:", "AGE-"]
            .iter()
            .any(|first| start.starts_with(first));
    let begins_key = |line: &str| {
        (line.starts_with("-----BEGIN") && line.contains("PRIVATE KEY"))
            || line.starts_with("AGE-SECRET-KEY-1")
    };
    is_key_file && text.lines().any(begins_key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::write_atomically;

    const KEY: &str =
        "-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA\n-----END OPENSSH PRIVATE KEY-----\n";
    const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";

    fn is_credential(path: &str, text: &str) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(path);
        write_atomically(&path, text.as_bytes()).unwrap();
        is_credential_file(&path).unwrap()
    }

    #[test]
    fn credential_file_names_match_in_any_case_but_templates_do_not() {
        for path in [
            ".env",
            ".ENV.local",
            "a/prod.env",
            ".netrc",
            "home/.kube/config",
            ".env~",
            "a.tfstate.backup",
            "id_rsa",
            "Server.PFX",
        ] {
            assert!(is_credential(path, ""), "{path}");
        }
        for path in [
            ".env.example",
            "sample.env",
            ".env.local.template",
            "environment.yml",
            "credentials",
            "token",
        ] {
            assert!(!is_credential(path, ""), "{path}");
        }
    }

    #[test]
    fn a_key_is_known_by_its_content_under_any_name() {
        assert!(is_credential("deploy", KEY));
        assert!(is_credential(
            "deploy",
            &format!("\u{feff}\r\n{}", KEY.replace('\n', "\r\n"))
        ));
        assert!(is_credential("chain.crt", &format!("{CERTIFICATE}{KEY}")));
        assert!(is_credential(
            "account.json",
            &serde_json::json!({"private_key": KEY}).to_string()
        ));
        assert!(is_credential("server.key", "0.\x02\x01\x00"));
        assert!(is_credential(
            "login.txt",
            &format!("hf_{}\n", "aB3".repeat(12))
        ));
        assert!(!is_credential("authority.pem", CERTIFICATE));
        assert!(!is_credential(
            "test_keys.py",
            &format!("KEY = '''\n{KEY}'''")
        ));
    }

    #[test]
    fn a_config_file_is_a_credential_only_if_it_contains_a_login() {
        assert!(is_credential(
            "pip.conf",
            "index-url = https://me:pw@index.example"
        ));
        assert!(is_credential(
            ".npmrc",
            "//registry.example/:_authToken=abc"
        ));
        assert!(!is_credential(
            "pip.conf",
            "index-url = https://index.example"
        ));
        assert!(!is_credential(
            ".npmrc",
            "//registry.example/:_authToken=${NPM_TOKEN}"
        ));
    }
}
