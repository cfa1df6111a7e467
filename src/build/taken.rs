//! Reads what a `copy` with `from` takes of another image, by the rules of Docker's `COPY --from`.

use std::collections::HashSet;
use std::io::{self, Read};

use globset::{Glob, GlobMatcher};

use crate::formats::tar_entries::{self, Name};
use crate::host::Context;
use crate::host::docker::Image;
use crate::host::store::Writer;
use crate::model::{CacheKey, Cause, Error, Result};
use crate::plan::ImageFiles;
use crate::recipe::CopyOrigin;

const MAX_LINKS: usize = 8;

enum Found {
    /// The path itself is one, and is followed.
    Link(String),
    Nothing,
    Files {
        file: Option<String>,
        programs: Vec<String>,
    },
}

pub async fn take(context: &Context, donor: &CopyOrigin, image: &Image, path: &str) -> Result<ImageFiles> {
    let (store, key) = (&context.store, CacheKey::new("files of an image", (path, &image.layers)));
    if let Some(taken) = store.get_record::<ImageFiles>(key).filter(|taken| store.has(&taken.archive)) {
        return Ok(taken);
    }
    let (folder, last) = path.rsplit_once('/').unwrap_or_default();
    let pattern = last.contains(['*', '?', '[']).then(|| Glob::new(last)).transpose();
    let pattern = pattern.map_err(|error| Error::input(error.to_string(), "correct the path of that `copy`"))?;
    let mut start = if pattern.is_some() { folder } else { path }.to_owned();
    let container = context.engine().await?.unstarted(&image.id).await?;
    for _ in 0..MAX_LINKS {
        let (mut out, pattern, is_root) = (store.writer()?, pattern.clone(), start.trim_matches('/').is_empty());
        let read =
            move |tar: &mut dyn Read| (sift(tar, is_root, pattern.map(|it| it.compile_matcher()), &mut out), out);
        let Some((found, out)) = container.archive(if is_root { "/" } else { &start }, read).await? else { break };
        let failed = |error| {
            let message = format!("cannot copy {path} from {donor}: {error}");
            Error::external(Cause::Docker, message, "check the disk's free space, or copy the whole folder")
        };
        match found.map_err(failed)? {
            Found::Nothing => break,
            Found::Link(target) if target.starts_with('/') => start = target,
            Found::Link(target) => start = format!("{}/{target}", start.rsplit_once('/').unwrap_or_default().0),
            Found::Files { file, programs } => {
                let (archive, name) = (out.finish()?, file.is_some().then(|| last.to_owned()));
                let taken =
                    ImageFiles { archive, file: file.map(|inside| (inside, name.unwrap_or_default())), programs };
                return store.put_record(key, &taken).map(|()| taken);
            }
        }
    }
    let fix = format!("a path there starts at `/`; `cudabox shell {}` shows the files", image.id);
    Err(Error::refused(Cause::StepFailed, format!("{donor} has no {path} to copy"), fix))
}

/// The engine's tar starts with the path's own name, which is dropped. So is the name of a folder that matches.
fn sift(tar: &mut dyn Read, is_root: bool, pattern: Option<GlobMatcher>, out: &mut Writer) -> io::Result<Found> {
    let text = |name: &[u8]| String::from_utf8_lossy(name).into_owned();
    let split = |path: &[u8]| -> (Name, Name) {
        let mut names = path.splitn(2, |byte| *byte == b'/').map(Vec::from);
        (names.next().unwrap_or_default(), names.next().unwrap_or_default())
    };
    let place = |path: &[u8], is_folder: bool| {
        let below = if is_root { path.to_owned() } else { split(path).1 };
        let Some(pattern) = &pattern else { return Some(below) };
        let (name, rest) = split(&below);
        (!name.is_empty() && pattern.is_match(text(&name))).then_some(if rest.is_empty() && !is_folder {
            name
        } else {
            rest
        })
    };
    let (mut link, mut file, mut programs, mut written, mut is_there) = (None, None, Vec::new(), HashSet::new(), false);
    tar_entries::each(tar, |mut member, data| {
        let (kind, is_start) = (member.kind(), !is_root && !member.path.contains(&b'/'));
        let path = match () {
            _ if is_start && kind.is_symlink() => {
                link = Some(text(&member.link));
                None
            }
            _ if is_start && kind.is_file() && pattern.is_none() => {
                file = Some(text(&member.path));
                Some(member.path.clone())
            }
            _ => place(&member.path, kind.is_dir()),
        };
        is_there |= path.is_some();
        let Some(path) = path.filter(|path| !path.is_empty()) else { return Ok(()) };
        if member.is_hard_link() {
            let target = place(&member.link, false).filter(|target| written.contains(target));
            member.link = target.ok_or_else(|| io::Error::other(format!("{} is a hard link", text(&path))))?;
        }
        let mut head = Vec::new();
        data.take(18).read_to_end(&mut head)?;
        programs.extend(matches!(head[..], [0x7f, b'E', b'L', b'F', .., 2 | 3, 0]).then(|| text(&path)));
        written.insert(path.clone());
        member.path = path;
        member.header.set_mtime(member.modified);
        member.write(out, head.chain(data))
    })?;
    tar_entries::end(out)?;
    Ok(match link {
        Some(target) => Found::Link(target),
        None if is_there => Found::Files { file, programs },
        None => Found::Nothing,
    })
}
