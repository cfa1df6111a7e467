//! Writes a rendered Dockerfile and its inputs into a folder.

use std::fs;
use std::io;
use std::path::Path;

use super::{Content, Rendered, SIGNATURE};
use crate::files;
use crate::plan::CopiedKind;
use crate::report::{Error, IoContext, Result};

/// The folder beside a Dockerfile that holds all that it reads.
pub const INPUTS: &str = "Dockerfile.d";

pub fn write_folder(rendered: &Rendered, folder: &Path) -> Result<()> {
    let (dockerfile, inputs) = (folder.join("Dockerfile"), folder.join(INPUTS));
    let is_ours = fs::read(&dockerfile).is_ok_and(|bytes| bytes.starts_with(SIGNATURE.as_bytes()));
    if let Some(theirs) = [&dockerfile, &inputs].into_iter().find(|path| !is_ours && path.exists()) {
        return Err(Error::input(
            format!("cudabox did not write {}", theirs.display()),
            "move it away, or choose another --out",
        ));
    }
    let staging =
        fs::create_dir_all(folder).and_then(|()| tempfile::tempdir_in(folder)).or_cannot("write to", folder)?;
    for input in &rendered.inputs {
        let to = staging.path().join(&input.path);
        match &input.content {
            Content::Text { text, executable } => {
                write(&to, files::usual_mode(*executable), |to| fs::write(to, text)).or_cannot("write", &to)?
            }
            Content::Local(from, _) => write(&to, 0o644, |to| fs::copy(from, to).map(drop)).or_cannot("copy", from)?,
            Content::Stored(_) => unreachable!("a Dockerfile that stands alone downloads its packages"),
            Content::Copied(copied) => {
                for (path, kind) in &copied.entries {
                    let (from, to) = (copied.source(path), to.join(path));
                    let written = match kind {
                        CopiedKind::Folder => fs::create_dir_all(&to),
                        CopiedKind::File { mode } => write(&to, *mode, |to| fs::copy(&from, to).map(drop)),
                        CopiedKind::Link(target) => {
                            fs::create_dir_all(files::folder_of(&to)).and_then(|()| files::link(target, &to))
                        }
                    };
                    written.or_cannot("copy", &from)?;
                }
            }
        }
    }
    files::write_atomically(&dockerfile, rendered.dockerfile.as_bytes())?;
    // The old inputs go into the staging folder, and are removed with it.
    fs::rename(&inputs, staging.path().join("old")).ok();
    fs::rename(staging.path().join(INPUTS), &inputs).or_cannot("write", &inputs)
}

/// The mode is fixed, since the image would otherwise inherit this user's umask.
fn write(path: &Path, mode: u32, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    fs::create_dir_all(files::folder_of(path))?;
    fill(path)?;
    files::set_mode(path, mode)
}
