//! Reading what people wrote, and writing so that nothing is ever half there.

mod credentials;
pub mod git;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::BinaryBytes;

pub use credentials::{is_credential_file, is_private_folder};

use crate::model::{Error, IoContext, Result, Source};

/// The text of a file that is parsed whole.
pub fn read_source(path: &Path, limit: u64) -> Result<Arc<Source>> {
    let source = read_text(path, limit)?;
    if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("lock") || ending.eq_ignore_ascii_case("toml"))
    {
        refuse_dense_toml(&source.name, &source.text)?;
    }
    Ok(source)
}

/// UTF-8, or UTF-16 with a byte-order mark. Every kind of line end becomes `\n`.
pub fn read_text(path: &Path, limit: u64) -> Result<Arc<Source>> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    let unreadable = |error| Error::input(format!("cannot read {name}: {error}"), "check the path");
    let file = File::open(path).map_err(unreadable)?;
    let is_too_large = file.metadata().map_err(unreadable)?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > limit;
    if is_too_large {
        return Err(Error::input(
            format!("{name} is larger than {}", BinaryBytes(limit)),
            "check that it is the right file",
        ));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    // A NUL is the mark of a binary file, or of UTF-16 without its byte-order mark.
    if malformed || text.contains('\0') {
        return Err(Error::input(format!("{name} is not UTF-8 text"), "save it as UTF-8"));
    }
    Ok(Arc::new(Source { name, text: text.replace("\r\n", "\n").replace('\r', "\n") }))
}

/// TOML's parser takes up to 90 bytes for each token before it looks at any, so a limit of size is not enough.
pub fn refuse_dense_toml(name: &str, text: &str) -> Result<()> {
    const MAX_TOKENS: usize = 1_500_000;
    match text.len() > MAX_TOKENS && toml_parser::Source::new(text).lex().nth(MAX_TOKENS).is_some() {
        true => Err(Error::input(
            format!("{name} holds more than 1.5 million words and marks"),
            "check that it is the right file",
        )),
        false => Ok(()),
    }
}

/// The folder that holds `path`, which is `.` for a bare file name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A path in which `~` is the home folder. A shell leaves that alone in `--out=~/a` and in `src=~/a`.
pub fn typed_path(text: &str) -> Result<PathBuf, String> {
    let path = shellexpand::tilde_with_context(text, || std::env::home_dir()?.into_os_string().into_string().ok());
    if path.is_empty() {
        return Err("is empty".into());
    }
    if path.starts_with('~') {
        return Err("starts with a `~` that is not this user's home folder".into());
    }
    Ok(path.into_owned().into())
}

/// For a command that writes a recipe, and has `--force`.
pub fn refuse_to_overwrite(path: &Path, force: bool) -> Result<()> {
    let name = path.display();
    if path.is_dir() {
        return Err(Error::input(format!("{name} is a folder"), "name a file, such as `cudabox.yaml`"));
    }
    if !force && path.symlink_metadata().is_ok() {
        return Err(Error::input(format!("{name} already exists"), "name another file, or replace it with --force"));
    }
    Ok(())
}

/// A file that vanishes unless it is persisted as `path`.
pub fn unfinished(path: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    fs::create_dir_all(folder_of(path))?;
    // `File::create_new` follows the umask, where a temporary file would be private.
    tempfile::Builder::new().make_in(folder_of(path), |path| File::create_new(path))
}

pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut file = unfinished(path)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().or_cannot("write", path)
}

#[cfg(unix)]
pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| std::os::unix::fs::PermissionsExt::mode(&file.permissions()) & 0o100 != 0)
}

/// Docker too takes every file from Windows to be a program.
#[cfg(not(unix))]
pub fn is_executable(_: &Path) -> bool {
    true
}

/// The mode of a file that is not private, whatever the umask.
pub fn usual_mode(executable: bool) -> u32 {
    if executable { 0o755 } else { 0o644 }
}

#[cfg(unix)]
pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode))
}

#[cfg(not(unix))]
pub fn set_mode(_: &Path, _: u32) -> io::Result<()> {
    Ok(())
}

pub fn write_program(path: &Path, bytes: &[u8]) -> Result<()> {
    write_atomically(path, bytes)?;
    set_mode(path, usual_mode(true)).or_cannot("write", path)
}

pub fn link(target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
}

/// The error for a file that must not be replaced.
pub fn refusal(path: &Path, was_ours: bool) -> Error {
    let fix = "choose another --out, or replace it with --force";
    if was_ours {
        Error::input(format!("{} may have been edited since cudabox wrote it", path.display()), fix)
    } else {
        Error::input(format!("cudabox did not write {}", path.display()), fix)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lock_that_would_take_gigabytes_to_parse_is_refused() {
        let file = tempfile::Builder::new().suffix(".yaml.lock").tempfile().unwrap();
        std::fs::write(&file, format!("a = {}", "[".repeat(1_500_000))).unwrap();
        assert!(super::read_source(file.path(), 16 << 20).unwrap_err().finding.message.contains("1.5 million"));
        std::fs::write(&file, format!("a = '{}'", "[".repeat(1_500_000))).unwrap();
        assert!(super::read_source(file.path(), 16 << 20).is_ok());
    }
}
