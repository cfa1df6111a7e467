//! Builds a stand-in for `.git`: a minimal repository for projects that derive their version from
//! git, as setuptools-scm does.
//!
//! The real `.git` never enters an image. The stand-in has the commit's id and date, the nearest
//! tags at their real distances, and the tracked files that are copied anyway. It has no remotes,
//! messages, authors or earlier contents.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use walkdir::WalkDir;

use crate::files::{self, git};
use crate::model::LogError;

/// The name of the tar archive that carries the stand-in among the copied files.
pub const ARCHIVE: &str = ".cudabox-git.tar";

const BUILD_FILES: [&str; 6] = [
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "CMakeLists.txt",
    "Makefile",
    "meson.build",
];
/// Lowercase text that shows that a build file or script reads a version from git.
const GIT_VERSION_MARKERS: [&str; 20] = [
    "setuptools_scm",
    "setuptools-scm",
    "use_scm_version",
    "hatch-vcs",
    "flit_scm",
    "versioneer",
    "versioningit",
    "dynamic-versioning",
    "git-versioning",
    "\"scm\"",
    "pbr=true",
    "pbr.build",
    "git describe",
    "describe --",
    "\"describe\"",
    "'describe'",
    "rev-parse",
    "rev-list",
    "git log",
    "git_executable",
];
/// The `git describe` options with which versioning tools choose a tag.
const TAG_FILTERS: [&[&str]; 4] = [
    &[],
    &["--tags"],
    &["--tags", "--match=*[0-9]*"],
    &["--tags", "--match=v[0-9]*"],
];
const BRANCH: &str = "refs/heads/stand-in";

/// The facts about a checkout from which tools derive a version.
struct GitVersion {
    commit: String,
    /// The commit time, in seconds since the Unix epoch.
    time: String,
    tags: BTreeMap<String, GitTag>,
    /// The number of commits that the stand-in needs.
    depth: usize,
    is_dirty: bool,
}

struct GitTag {
    /// The number of commits between the tag and `HEAD`.
    distance: usize,
    is_annotated: bool,
}

/// Writes [`ARCHIVE`] into `scratch` if the checkout's build files or the later steps' `scripts`
/// ask git for a version, and returns whether it did. `copied` holds the paths that the step
/// copies. If git cannot give a version, nothing is written, and the steps fail as they would
/// locally.
pub fn write_stand_in(
    checkout: &Path,
    copied: &HashSet<&Path>,
    scripts: &str,
    scratch: &Path,
) -> io::Result<bool> {
    let is_build_file = |path: &&&Path| {
        BUILD_FILES.iter().any(|name| path.ends_with(name))
            || path
                .extension()
                .is_some_and(|extension| extension == "cmake" || extension == "sh")
    };
    let build_files = copied.iter().filter(is_build_file);
    let build_files = build_files.filter_map(|path| {
        files::read_text(&checkout.join(path), 1 << 20).ok_or_log("read a build file")
    });
    let text = build_files
        .fold(scripts.to_owned(), |text, file| text + "\n" + &file.text)
        .to_lowercase();
    if !GIT_VERSION_MARKERS.iter().any(|word| text.contains(word)) {
        return Ok(false);
    }
    let Some(version) =
        GitVersion::of(checkout, text.contains("rev-list")).ok_or_log("read the version from git")
    else {
        return Ok(false);
    };

    let tracked = git::output(git::command(checkout).args(["ls-files", "-z"]), &[])?;
    let is_file = |path: &Path| {
        checkout
            .join(path)
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_file())
    };
    let tracked =
        git::paths(&tracked).filter(|path| copied.contains(path.as_path()) && is_file(path));
    let mut names: Vec<_> = tracked
        .map(|path| path.to_string_lossy().into_owned())
        .collect();
    // `git hash-object` reads one path per line.
    names.retain(|name| !name.contains(['\n', '\r']));
    let repository = tempfile::tempdir_in(scratch)?;
    version.write_repository(repository.path(), checkout, &names)?;
    pack(repository.path(), &scratch.join(ARCHIVE))?;
    Ok(true)
}

fn trimmed_text(output: &[u8]) -> String {
    String::from_utf8_lossy(output).trim().to_owned()
}

impl GitVersion {
    /// Reads the version facts. `counts_commits` means that the project counts all commits, so the
    /// stand-in needs as many as the real history.
    fn of(checkout: &Path, counts_commits: bool) -> io::Result<Self> {
        let query = |args: &[&str]| {
            git::output(git::command(checkout).args(args), &[]).map(|output| trimmed_text(&output))
        };
        let commit = query(&["rev-parse", "--verify", "HEAD"])?;
        let mut tags = BTreeMap::new();
        for filter in TAG_FILTERS {
            // `git describe` fails if no tag matches.
            let Ok(described) = query(&[&["describe", "--long"], filter].concat()) else {
                continue;
            };
            // The output is `TAG-DISTANCE-gHASH`, such as `v1.2-5-gabc1234`.
            let [_, distance, name] = described.rsplitn(3, '-').collect::<Vec<_>>()[..] else {
                continue;
            };
            let is_annotated = query(&["cat-file", "-t", &format!("refs/tags/{name}")])? == "tag";
            tags.insert(
                name.to_owned(),
                GitTag {
                    distance: distance.parse().map_err(io::Error::other)?,
                    is_annotated,
                },
            );
        }
        // Stopping at the tags gives a shallow clone the same stand-in as a full clone.
        let depth = match tags.values().map(|tag| tag.distance + 1).max() {
            Some(depth) if !counts_commits => depth,
            _ => query(&["rev-list", "--count", "HEAD"])?
                .parse()
                .map_err(io::Error::other)?,
        };
        let time = query(&["log", "-1", "--no-show-signature", "--format=%ct"])?;
        let is_dirty = !query(&["status", "--porcelain", "--untracked-files=no"])?.is_empty();
        Ok(Self {
            commit,
            time,
            tags,
            depth,
            is_dirty,
        })
    }

    /// Creates the stand-in in `folder`, tracking the files `names` of `checkout`.
    fn write_repository(&self, folder: &Path, checkout: &Path, names: &[String]) -> io::Result<()> {
        let write = |path: &str, text: &str| {
            let path = folder.join(".git").join(path);
            fs::create_dir_all(files::folder_of(&path)).and_then(|()| fs::write(path, text))
        };
        let run = |args: &[&str], input: &str| {
            let mut command = git::command(folder);
            // The output must not depend on the user's settings or on git's compression library.
            command
                .env("GIT_CONFIG_GLOBAL", "/dev/null")
                .env("GIT_CONFIG_NOSYSTEM", "1");
            command
                .args([
                    "-c",
                    "core.compression=0",
                    "-c",
                    "core.logAllRefUpdates=false",
                ])
                .args(args);
            git::output(&mut command, input.as_bytes()).map(|output| trimmed_text(&output))
        };
        write("HEAD", &format!("ref: {BRANCH}\n"))?;
        for name in ["objects", "refs"] {
            fs::create_dir_all(folder.join(".git").join(name))?;
        }

        let paths: String = names
            .iter()
            .map(|name| format!("{}\n", checkout.join(name).display()))
            .collect();
        // The output has one line for each file: the id of its git object.
        let blobs = run(
            &["hash-object", "-w", "--no-filters", "--stdin-paths"],
            &paths,
        )?;
        let index_entry = |(name, blob): (&String, &str), flips_mode: bool| {
            let mode = files::world_readable_mode(
                files::is_executable(&checkout.join(name)) != flips_mode,
            );
            // git writes a regular file's mode as 100644 or 100755.
            format!("100{mode:o} {blob}\t{name}\0")
        };
        let tracked = || names.iter().zip(blobs.lines());
        let mut entries: String = tracked().map(|file| index_entry(file, false)).collect();
        run(&["update-index", "-z", "--index-info"], &entries)?;
        let tree = run(&["write-tree"], "")?;
        // One staged mode change makes the repository dirty, like the checkout.
        if self.is_dirty {
            entries.extend(tracked().take(1).map(|file| index_entry(file, true)));
        }
        fs::remove_file(folder.join(".git/index"))?;
        run(&["update-index", "-z", "--index-info"], &entries)?;
        // The index cannot have timestamps that match the files in the image, so git must not
        // compare them.
        let nul_separated_names: String = names.iter().map(|name| format!("{name}\0")).collect();
        run(
            &["update-index", "-z", "--assume-unchanged", "--stdin"],
            &nul_separated_names,
        )?;

        let identity = format!("cudabox <> {} +0000", self.time);
        // In `git fast-import`, `data 0` is an empty message. The line `M 040000 TREE ""` sets the
        // root folder of the last commit.
        let commit = format!("commit {BRANCH}\ncommitter {identity}\ndata 0\n");
        run(
            &["fast-import", "--quiet"],
            &format!("{}M 040000 {tree} \"\"\n", commit.repeat(self.depth)),
        )?;
        let tip = run(&["rev-parse", BRANCH], "")?;
        for (name, tag) in &self.tags {
            let mut target = self.commit.clone();
            if tag.distance > 0 {
                target = run(&["rev-parse", &format!("{BRANCH}~{}", tag.distance)], "")?;
            }
            if tag.is_annotated {
                let object =
                    format!("object {target}\ntype commit\ntag {name}\ntagger {identity}\n\n");
                target = run(
                    &["hash-object", "-w", "--literally", "-t", "tag", "--stdin"],
                    &object,
                )?;
            }
            write(&format!("refs/tags/{name}"), &format!("{target}\n"))?;
        }

        // A replace ref gives the last commit the real id. git requires an object file for that id,
        // but never reads it.
        let object = |id: &str| folder.join(".git/objects").join(&id[..2]).join(&id[2..]);
        fs::create_dir_all(files::folder_of(&object(&self.commit)))?;
        let empty_blob = run(&["hash-object", "-w", "--stdin"], "")?;
        fs::copy(object(&empty_blob), object(&self.commit))?;
        write(
            &format!("refs/replace/{}", self.commit),
            &format!("{tip}\n"),
        )?;
        write("HEAD", &format!("{}\n", self.commit))?;
        fs::remove_file(folder.join(".git").join(BRANCH))?;
        // Locking the index stops `git status` from writing data that would differ between builds.
        write("index.lock", "")
    }
}

fn pack(folder: &Path, archive: &Path) -> io::Result<()> {
    let mut tar = tar::Builder::new(fs::File::create(archive)?);
    tar.mode(tar::HeaderMode::Deterministic);
    for entry in WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        tar.append_path_with_name(
            entry.path(),
            entry
                .path()
                .strip_prefix(folder)
                .map_err(io::Error::other)?,
        )?;
    }
    // Later steps can see which copied files are newer than others. A fixed time keeps the archive
    // at the same place in that order.
    tar.into_inner()?.set_modified(SystemTime::UNIX_EPOCH)
}
