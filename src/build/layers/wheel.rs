//! Lays wheels out in a layer as pip would in `/opt/venv`, by the rules of the binary distribution format.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use base64::Engine;
use pep508_rs::PackageName;
use zip::ZipArchive;

use super::unpack::{Payload, blame};
use crate::formats::tar_entries::{self, Member};
use crate::host::store::Store;
use crate::model::version::PythonVersion;
use crate::model::{Blob, Result, SafeName, Sha256};
use crate::plan::layers::DuplicateLibraries;
use crate::plan::lock::Wheel;

const VENV: &str = "opt/venv";
const INTERPRETER: &str = "/opt/venv/bin/python3";
const MAX_TEXT_BYTES: u64 = 64 << 20;

type Zip = ZipArchive<BufReader<File>>;

#[derive(Clone, Debug, serde::Serialize)]
pub struct WheelGroup {
    pub wheels: Vec<WheelFile>,
    python: PythonVersion,
    /// Files of the wheels that become links, and where each leads.
    pub links: BTreeMap<String, String>,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct WheelFile {
    pub project: PackageName,
    file: SafeName,
    pub blob: Blob,
}

enum Source {
    Zipped { wheel: usize, index: usize, is_script: bool },
    Text { text: Vec<u8>, executable: bool },
    Link(String),
}

impl WheelGroup {
    pub fn new(wheels: &[&Wheel], python: &PythonVersion) -> Self {
        let file =
            |wheel: &&Wheel| WheelFile { project: wheel.name.clone(), file: wheel.file.clone(), blob: wheel.blob };
        Self { wheels: wheels.iter().map(file).collect(), python: python.clone(), links: BTreeMap::new() }
    }

    pub fn site_packages(&self) -> String {
        format!("{VENV}/lib/python{}/site-packages", self.python)
    }

    /// The libraries that may have a twin, by their paths in the wheels.
    pub fn libraries(&self, store: &Store) -> Result<Vec<(String, Blob)>> {
        let of_wheel = |wheel: &WheelFile| {
            let file = store.open(&wheel.blob, wheel.file.as_str())?;
            // `install` says what is wrong with a wheel, and these hashes only ever pick a file of the image.
            let rows = Zip::new(file).map_err(io::Error::from).and_then(|mut zip| record(&mut zip)).unwrap_or_default();
            let library = |(path, (hash, size)): (String, (String, String))| {
                DuplicateLibraries::library(&path)?;
                let hash = base64::prelude::BASE64_URL_SAFE_NO_PAD.decode(hash.strip_prefix("sha256=")?).ok()?;
                Some((path, Blob { size: size.parse().ok()?, sha256: hex::encode(hash).parse::<Sha256>().ok()? }))
            };
            Ok(rows.into_iter().filter_map(library).collect::<Vec<_>>())
        };
        self.wheels.iter().map(of_wheel).collect::<Result<Vec<_>>>().map(|all| all.concat())
    }

    pub fn install(&self, store: &Store) -> Result<Payload> {
        let mut sources = BTreeMap::new();
        for (position, wheel) in self.wheels.iter().enumerate() {
            let file = store.open(&wheel.blob, wheel.file.as_str())?;
            let listed = Zip::new(file).map_err(io::Error::from).and_then(|mut zip| self.sources(position, &mut zip));
            sources.extend(blame(listed, store, wheel.file.as_str())?);
        }
        let (mut layer, mut folders, mut open) = (store.writer()?, BTreeMap::new(), None::<(usize, Zip)>);
        for (path, source) in &sources {
            let mut write = || {
                for folder in tar_entries::folders(path.as_bytes()) {
                    if folders.insert(String::from_utf8_lossy(folder).into_owned(), 0o755).is_none() {
                        Member::folder(folder, 0o755).write(&mut layer, io::empty())?;
                    }
                }
                let path = path.as_str();
                match source {
                    Source::Link(target) => Member::symlink(path, target.as_str()).write(&mut layer, io::empty()),
                    Source::Text { text, executable } => {
                        Member::file(path, text.len() as u64, *executable).write(&mut layer, &text[..])
                    }
                    Source::Zipped { wheel, index, is_script } => {
                        // One at a time, since there may be more wheels than a process may have files open.
                        let zip = match open.take().filter(|(which, _)| which == wheel) {
                            Some((_, zip)) => zip,
                            None => Zip::new(BufReader::with_capacity(
                                1 << 16,
                                File::open(store.path(&self.wheels[*wheel].blob.sha256))?,
                            ))?,
                        };
                        copy(open.insert((*wheel, zip)).1.by_index(*index)?, path, *is_script, &mut layer)
                    }
                }
            };
            blame(write(), store, &format!("the wheel of /{path}"))?;
        }
        blame(tar_entries::end(&mut layer), store, "wheels")?;
        Ok(Payload { layer: layer.finish()?, folders, files: sources.into_keys().collect() })
    }

    /// Each file that installing one wheel makes, by its path in the image.
    fn sources(&self, wheel: usize, zip: &mut Zip) -> io::Result<BTreeMap<String, Source>> {
        let (site, info, rows) = (self.site_packages(), info_folder(zip)?, record(zip)?);
        let (mut sources, mut hashes) = (BTreeMap::new(), HashMap::new());
        for (index, name) in zip.file_names().enumerate() {
            let name = name?;
            if name.ends_with('/') {
                continue;
            }
            let name = String::from_utf8_lossy(&tar_entries::name(name.as_bytes())?).into_owned();
            let (path, is_script) = self.place(wheel, &name)?;
            hashes.extend(rows.get(&name).filter(|_| !is_script).map(|row| (path.clone(), row)));
            let link = self.links.get(&name).cloned().map(Source::Link);
            sources.insert(path, link.unwrap_or(Source::Zipped { wheel, index, is_script }));
        }
        for (name, text) in launchers(&text(zip, &format!("{info}/entry_points.txt"))?)? {
            let path = format!("{VENV}/bin/{name}");
            hashes.remove(&path);
            sources.insert(path, Source::Text { text: text.into(), executable: true });
        }
        let own =
            |name: &str, text: Vec<u8>| (format!("{site}/{info}/{name}"), Source::Text { text, executable: false });
        sources.extend([own("INSTALLER", "cudabox\n".into()), own("REQUESTED", Vec::new()), own("RECORD", Vec::new())]);

        let mut record = csv::Writer::from_writer(Vec::new());
        for path in sources.keys() {
            let (hash, size) = hashes.get(path).map_or(("", ""), |(hash, size)| (hash, size));
            let outside = || format!("../../..{}", &path[VENV.len()..]);
            record.write_record([
                &path.strip_prefix(&format!("{site}/")).map_or_else(outside, String::from),
                hash,
                size,
            ])?;
        }
        sources.extend([own("RECORD", record.into_inner().map_err(|error| error.into_error())?)]);
        Ok(sources)
    }

    /// Where a file of a wheel goes, and whether it is a script.
    fn place(&self, wheel: usize, name: &str) -> io::Result<(String, bool)> {
        let (scheme, rest) = match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            [first, scheme, rest] if first.ends_with(".data") => (scheme, rest),
            _ => ("purelib", name),
        };
        let folder = match scheme {
            "purelib" | "platlib" => self.site_packages(),
            "scripts" => format!("{VENV}/bin"),
            "headers" => format!("{VENV}/include/site/python{}/{}", self.python, self.wheels[wheel].project),
            "data" => VENV.into(),
            _ => return Err(io::Error::other(format!("{name} is in no folder that the format knows"))),
        };
        Ok((format!("{folder}/{rest}"), scheme == "scripts"))
    }
}

fn copy(file: zip::read::ZipFile<impl Read>, path: &str, is_script: bool, layer: &mut dyn io::Write) -> io::Result<()> {
    let executable = file.unix_mode().is_some_and(|mode| mode & 0o170_000 == 0o100_000 && mode & 0o111 != 0);
    let (mut size, mut file, mut start) = (file.size(), BufReader::new(file), Vec::new());
    if is_script && file.fill_buf()?.starts_with(b"#!python") {
        start = format!("#!{INTERPRETER}\n").into();
        size = size.saturating_sub(file.skip_until(b'\n')? as u64) + start.len() as u64;
    }
    Member::file(path, size, executable).write(layer, start.chain(file))
}

fn info_folder(zip: &Zip) -> io::Result<String> {
    let folder =
        |name: std::borrow::Cow<str>| Some(name.split_once('/')?.0.to_owned()).filter(|it| it.ends_with(".dist-info"));
    match Vec::from_iter(zip.file_names().flatten().filter_map(folder).collect::<BTreeSet<_>>()).as_slice() {
        [only] => Ok(only.clone()),
        _ => Err(io::Error::other("it must have exactly one .dist-info folder")),
    }
}

/// Empty if there is no such file.
fn text(zip: &mut Zip, name: &str) -> io::Result<String> {
    match zip.by_name(name) {
        Err(zip::result::ZipError::FileNotFound) => Ok(String::new()),
        file => io::read_to_string(file?.take(MAX_TEXT_BYTES)),
    }
}

/// The hash and size that a wheel gives for each of its files.
fn record(zip: &mut Zip) -> io::Result<BTreeMap<String, (String, String)>> {
    let text = text(zip, &format!("{}/RECORD", info_folder(zip)?))?;
    let rows =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text.as_bytes()).into_deserialize();
    Ok(rows.flatten().map(|(path, hash, size)| (path, (hash, size))).collect())
}

/// The name and text of the program for each entry point that asks for one.
pub fn launchers(entry_points: &str) -> io::Result<Vec<(String, String)>> {
    let (mut launchers, mut is_wanted) = (Vec::new(), false);
    for line in entry_points.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['#', ';'])) {
        if line.starts_with('[') {
            is_wanted = matches!(line.trim_matches(['[', ']', ' ']), "console_scripts" | "gui_scripts");
        } else if is_wanted {
            let odd = || io::Error::other(format!("`{line}` is not an entry point"));
            let (name, target) = line.split_once('=').ok_or_else(odd)?;
            let (module, function) = target.split('[').next().unwrap_or_default().split_once(':').ok_or_else(odd)?;
            let (name, module, function) = (name.trim(), module.trim(), function.trim());
            let is_dotted =
                |text: &str| !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "._".contains(c));
            if tar_entries::name(name.as_bytes())? != name.as_bytes()
                || name.is_empty()
                || !is_dotted(module)
                || !is_dotted(function)
            {
                return Err(odd());
            }
            let first = function.split('.').next().unwrap_or_default();
            let body = format!(
                "import sys\nfrom {module} import {first}\n\nif __name__ == \"__main__\":\n    sys.exit({function}())\n"
            );
            launchers.push((name.to_owned(), format!("#!{INTERPRETER}\n{body}")));
        }
    }
    Ok(launchers)
}
