//! Works out which files of a wheel are copies of source files, and replaces or removes those
//! copies.
//!
//! A top-level name is the first component of a path in the wheel, such as `app` in `app/cli.py`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use pep508_rs::PackageName;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::snapshot::SourceSnapshot;
use crate::formats::wheel::{WheelContents, WheelMember};
use crate::model::{Blob, IoContext, Result};
use crate::plan::LocalFiles;

/// Where the files of a wheel came from. A team's shared cache stores it, so its form must not change.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WheelLayout {
    /// The source folder or file of each top-level name, such as `src/app` for `app`.
    roots: BTreeMap<String, String>,
    /// The paths in the wheel that are copies of the files under `roots`.
    copies: BTreeSet<String>,
    /// The files under `roots` that the backend did not copy, by the paths that they would have.
    left_out: BTreeSet<String>,
    /// The source files whose place in the wheel does not follow from `roots`, such as scripts.
    other_sources: BTreeMap<String, Blob>,
}

/// Splits `app/cli.py` into `app` and `/cli.py`.
fn split_top_level(path: &str) -> (&str, &str) {
    path.split_at(path.find('/').unwrap_or(path.len()))
}

impl WheelLayout {
    /// Compares a wheel with the files that it was built from.
    pub fn of(wheel: &WheelContents, sources: &SourceSnapshot) -> Self {
        let mut by_content = HashMap::<Blob, Vec<&str>>::new();
        for (path, (blob, _)) in &sources.files {
            by_content.entry(*blob).or_default().push(path);
        }
        let equal_sources = |member: &WheelMember| by_content.get(&Blob::of(&member.bytes));
        let matches = Vec::from_iter(
            (wheel.files.iter()).filter_map(|(path, member)| Some((path, equal_sources(member)?))),
        );

        // Several sources may be equal, as empty `__init__.py` files are. The folder that explains
        // the most files is the root.
        let mut counts = BTreeMap::<&str, BTreeMap<&str, usize>>::new();
        for (path, equal) in matches
            .iter()
            .filter(|(path, _)| WheelContents::is_importable(path))
        {
            let (top, rest) = split_top_level(path);
            for root in equal.iter().filter_map(|source| source.strip_suffix(rest)) {
                if !rest.is_empty() || Path::new(root).ends_with(top) {
                    *counts.entry(top).or_default().entry(root).or_default() += 1;
                }
            }
        }
        let mut layout = Self::default();
        for (top, counts) in counts {
            let rank = |(root, count): &(&str, usize)| {
                (
                    Path::new(root).ends_with(top),
                    !root.starts_with("build/"),
                    *count,
                )
            };
            let mut ranked = Vec::from_iter(counts);
            ranked.sort_by_key(|candidate| (Reverse(rank(candidate)), candidate.0.len()));
            layout.roots.insert(top.to_owned(), ranked[0].0.to_owned());
            // If another folder fits as well, the backend must run again once that one changes.
            for (rival, _) in ranked[1..]
                .iter()
                .filter(|other| rank(other) == rank(&ranked[0]))
            {
                let files = sources
                    .files
                    .iter()
                    .filter(|(path, _)| Path::new(path).starts_with(rival));
                layout
                    .other_sources
                    .extend(files.map(|(path, (blob, _))| (path.clone(), *blob)));
            }
        }
        for (path, equal) in matches {
            if layout
                .source_of(path)
                .is_some_and(|source| equal.contains(&source.as_str()))
            {
                layout.copies.insert(path.clone());
            } else if !wheel.files[path].bytes.trim_ascii().is_empty() {
                let hashes = equal
                    .iter()
                    .map(|source| (source.to_string(), sources.files[*source].0));
                layout.other_sources.extend(hashes);
            }
        }
        let left_out = layout
            .candidates(sources)
            .filter(|path| !layout.copies.contains(path));
        layout.left_out = left_out.collect();
        layout
    }

    fn source_of(&self, path: &str) -> Option<String> {
        let (top, rest) = split_top_level(path);
        Some(format!("{}{rest}", self.roots.get(top)?))
    }

    /// Returns the path in the wheel that each source file under the roots would have.
    fn candidates<'a>(&'a self, sources: &'a SourceSnapshot) -> impl Iterator<Item = String> + 'a {
        self.roots.iter().flat_map(|(top, root)| {
            let rests = sources
                .files
                .keys()
                .filter_map(move |path| path.strip_prefix(root));
            let rests = rests.filter(|rest| rest.is_empty() || rest.starts_with('/'));
            rests.map(move |rest| format!("{top}{rest}"))
        })
    }

    /// Returns the source files that are in the wheel, and that an edit of the folder cannot reach.
    pub fn other_sources(&self) -> impl Iterator<Item = &String> {
        self.other_sources.keys()
    }

    /// Returns whether it is known what the backend would do with each new file under the roots.
    /// That is so only for a module beside others that it all copied.
    pub fn explains_new_files(&self, sources: &SourceSnapshot) -> bool {
        fn module_folder(path: &str) -> Option<&Path> {
            Path::new(path).parent().filter(|_| path.ends_with(".py"))
        }
        let [copied, left_out] = [&self.copies, &self.left_out]
            .map(|paths| BTreeSet::from_iter(paths.iter().filter_map(|path| module_folder(path))));
        self.candidates(sources)
            .filter(|path| !self.copies.contains(path) && !self.left_out.contains(path))
            .all(|path| {
                module_folder(&path)
                    .is_some_and(|folder| copied.contains(folder) && !left_out.contains(folder))
            })
    }

    /// Returns whether the files that are not plain copies are as they were.
    pub fn fits(&self, sources: &SourceSnapshot) -> bool {
        let is_unchanged = |(path, blob): (&String, &Blob)| {
            sources
                .files
                .get(path)
                .is_some_and(|(current, _)| current == blob)
        };
        self.other_sources.iter().all(is_unchanged)
    }

    pub fn remove_copies(&self, wheel: &mut WheelContents) {
        wheel.files.retain(|path, _| !self.copies.contains(path));
    }

    /// Replaces the copies with the current files. The sources must pass [`Self::fits`] and
    /// [`Self::explains_new_files`].
    pub fn refresh(
        &self,
        wheel: &mut WheelContents,
        files: &LocalFiles,
        sources: &SourceSnapshot,
    ) -> Result<()> {
        self.remove_copies(wheel);
        for path in self.candidates(sources) {
            if !self.left_out.contains(&path)
                && let Some(source) = self.source_of(&path)
            {
                let file = files.source(source.as_ref());
                let bytes = fs::read(&file).io_context("read", &file)?;
                let is_executable = sources.files[&source].1;
                wheel.files.insert(
                    path,
                    WheelMember {
                        bytes,
                        is_executable,
                    },
                );
            }
        }
        Ok(())
    }

    /// Removes the copies, and makes Python import them from the package's folder at `mount`.
    pub fn make_editable(&self, wheel: &mut WheelContents, name: &PackageName, mount: &str) {
        self.remove_copies(wheel);
        let roots = self
            .roots
            .iter()
            .map(|(top, root)| (top, format!("{mount}/{root}")));
        let built = wheel.files.keys().filter(|path| {
            WheelContents::is_importable(path) && (path.ends_with(".py") || path.ends_with(".so"))
        });
        let settings = json!({"roots": BTreeMap::from_iter(roots), "built": Vec::from_iter(built)});
        let module = format!("_cudabox_{}", name.as_dist_info_name());
        // A JSON string is also a Python string.
        let call = format!("install({})", json!(settings.to_string()));
        wheel.add_text(
            format!("{module}.py"),
            format!("{}\n\n{call}\n", include_str!("editable.py")),
        );
        wheel.add_text(format!("{module}.pth"), format!("import {module}\n"));
    }
}
