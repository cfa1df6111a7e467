//! What a package says of itself, read without running any of its code.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;
use std::sync::LazyLock;

use pep440_rs::Version;
use pep508_rs::PackageName;
use regex::Regex;
use serde::Deserialize;

use super::sdist::{Backend, Sdist, Toolchain, read_text};
use crate::model::version::leading_numbers;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub version: Option<Version>,
    /// Absent if only its build backend can tell.
    pub requires: Option<Vec<String>>,
    pub build_requires: Vec<String>,
    pub backend: Backend,
    pub toolchain: Toolchain,
    /// Whether its `setup.py` imports torch.
    pub imports_torch: bool,
}

impl Metadata {
    /// Of a wheel, or of an archive with one folder at its top.
    pub fn read(path: &Path, name: &str, subdirectory: Option<&str>) -> io::Result<Self> {
        if !name.ends_with(".whl") {
            return Self::of_sdist(&Sdist::read(path, name, subdirectory)?);
        }
        let mut zip = zip::ZipArchive::new(BufReader::new(File::open(path)?))?;
        let is_it = |name: &str| name.ends_with(".dist-info/METADATA") && name.matches('/').count() == 1;
        let position = zip.file_names().position(|name| name.is_ok_and(|name| is_it(&name)));
        let position = position.ok_or_else(|| io::Error::other("it has no METADATA"))?;
        Ok(Self::of_wheel(&read_text(&mut zip.by_index(position)?)?))
    }

    /// From the text of a `METADATA` file.
    pub fn of_wheel(info: &str) -> Self {
        let version = field(info, "Version").find_map(|text| text.parse().ok());
        Self { version, requires: Some(field(info, "Requires-Dist").map(String::from).collect()), ..Self::default() }
    }

    fn of_sdist(sdist: &Sdist) -> io::Result<Self> {
        let PyProject { project, build_system } = match &sdist.pyproject {
            Some(text) => toml::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| io::Error::other(format!("its pyproject.toml: {}", error.message())))?,
            None if sdist.setup_py.is_some() => PyProject::default(),
            None => return Err(io::Error::other("it has no pyproject.toml and no setup.py")),
        };
        let info = sdist.pkg_info.as_deref().unwrap_or_default();
        let of_project = project.as_ref().and_then(|it| it.version.as_deref());
        let build_system = build_system.unwrap_or_else(BuildSystem::implied);
        Ok(Self {
            version: field(info, "Version").chain(of_project).find_map(|text| text.parse().ok()),
            requires: requirements(sdist, project.as_ref()),
            build_requires: sdist.with_undeclared_tools(build_system.requires),
            backend: Backend { name: build_system.build_backend, path: build_system.backend_path },
            toolchain: sdist.toolchain(),
            imports_torch: sdist.imports_torch(),
        })
    }
}

fn field<'a>(info: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    let headers = info.lines().take_while(|line| !line.is_empty());
    headers.filter_map(move |line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

fn requirements(sdist: &Sdist, project: Option<&Project>) -> Option<Vec<String>> {
    let info = sdist.pkg_info.as_deref().unwrap_or_default();
    let stated: Vec<_> = field(info, "Requires-Dist").map(String::from).collect();
    if !stated.is_empty() {
        return Some(stated);
    }
    // Older setuptools leaves the requirements out of PKG-INFO.
    if let Some(listed) = &sdist.requires_txt {
        return Some(egg_requires(listed));
    }
    if let Some(project) = project.filter(|it| !it.dynamic.iter().any(|key| key == "dependencies")) {
        let extras = project.optional_dependencies.iter();
        let optional = extras.flat_map(|(extra, lines)| lines.iter().map(move |line| when(line, extra, "")));
        return Some(project.dependencies.iter().cloned().chain(optional).collect());
    }
    // From version 2.2 on, PKG-INFO is complete but for the fields that it calls dynamic.
    let is_complete = field(info, "Metadata-Version").any(|version| leading_numbers(version) >= vec![2, 2])
        && !field(info, "Dynamic").any(|name| name.eq_ignore_ascii_case("requires-dist"));
    // setuptools writes no requires.txt for a package that needs nothing.
    (is_complete || sdist.has_egg_info).then(Vec::new)
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct PyProject {
    project: Option<Project>,
    build_system: Option<BuildSystem>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Project {
    version: Option<String>,
    dependencies: Vec<String>,
    optional_dependencies: std::collections::BTreeMap<String, Vec<String>>,
    dynamic: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct BuildSystem {
    requires: Vec<String>,
    build_backend: Option<String>,
    backend_path: Vec<String>,
}

impl BuildSystem {
    /// What pip assumes of a project that names none.
    fn implied() -> Self {
        Self { requires: vec!["setuptools".into()], ..Self::default() }
    }
}

/// A requirement that holds only with an extra and a marker, either of which may be empty.
fn when(line: &str, extra: &str, marker: &str) -> String {
    let (line, own) = line.split_once(';').unwrap_or((line, ""));
    let markers = [own, marker].into_iter().filter(|it| !it.is_empty()).map(|it| format!("({})", it.trim()));
    let all: Vec<_> = markers.chain((!extra.is_empty()).then(|| format!("extra == '{extra}'"))).collect();
    if all.is_empty() { line.into() } else { format!("{} ; {}", line.trim(), all.join(" and ")) }
}

/// Its sections are `[EXTRA:MARKER]`.
fn egg_requires(text: &str) -> Vec<String> {
    let (mut section, mut lines) = (("", ""), Vec::new());
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        match line.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            Some(name) => section = name.split_once(':').unwrap_or((name, "")),
            None => lines.push(when(line, section.0, section.1)),
        }
    }
    lines
}

/// A package that will be in the image without being fetched as a wheel: the base's, or an extension.
#[derive(Clone, Debug, Deserialize)]
pub struct Provided {
    pub name: PackageName,
    pub version: Version,
    pub requires: Vec<String>,
}

impl Provided {
    /// Writes a wheel that has its metadata and nothing else, for uv to resolve with.
    pub fn write_stand_in(&self, folder: &Path) -> io::Result<()> {
        static EXTRA: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"extra *== *['"]([\w.-]+)"#).expect("a literal pattern"));
        let Self { name, version, requires } = self;
        let stem = format!("{}-{version}", name.as_ref().replace('-', "_"));
        let mut zip = zip::ZipWriter::new(File::create(folder.join(format!("{stem}-py3-none-any.whl")))?);
        for (file, text) in [("RECORD", ""), ("WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n"), ("METADATA", "")] {
            zip.start_file(format!("{stem}.dist-info/{file}"), zip::write::SimpleFileOptions::default())?;
            zip.write_all(text.as_bytes())?;
        }
        writeln!(zip, "Metadata-Version: 2.1\nName: {name}\nVersion: {version}")?;
        let extras = requires.iter().flat_map(|line| EXTRA.captures_iter(line)).map(|found| found[1].to_owned());
        BTreeSet::from_iter(extras).iter().try_for_each(|extra| writeln!(zip, "Provides-Extra: {extra}"))?;
        requires.iter().try_for_each(|line| writeln!(zip, "Requires-Dist: {}", line.replace('\n', " ")))?;
        zip.finish().map(drop).map_err(io::Error::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requires(info: Option<&str>, listed: Option<&str>, project: &str) -> Option<Vec<String>> {
        let sdist = Sdist {
            pkg_info: info.map(String::from),
            requires_txt: listed.map(String::from),
            pyproject: Some(project.into()),
            ..Sdist::default()
        };
        Metadata::of_sdist(&sdist).unwrap().requires
    }

    #[test]
    fn requirements_are_found_wherever_a_backend_has_put_them() {
        let info = "Version: 1.0\r\nRequires-Dist: a>1\r\n\r\nRequires-Dist: in the description\r\n";
        assert_eq!(requires(Some(info), Some("b"), "").unwrap(), ["a>1"]);
        let listed = "a\n\n[:python_version < '3.11']\nb\n[gpu]\nc\n";
        let expected = ["a", "b ; (python_version < '3.11')", "c ; extra == 'gpu'"];
        assert_eq!(requires(Some("Version: 1.0"), Some(listed), "").unwrap(), expected);
        let project = "[project]\ndependencies = ['a']\noptional-dependencies.gpu = ['c; os_name == \"posix\"']";
        assert_eq!(requires(None, None, project).unwrap(), ["a", "c ; (os_name == \"posix\") and extra == 'gpu'"]);
        assert_eq!(requires(None, None, "[project]\ndynamic = ['dependencies']"), None);
    }

    #[test]
    fn silence_means_no_requirements_only_where_the_format_says_so() {
        assert_eq!(requires(Some("Metadata-Version: 2.1"), None, ""), None);
        assert_eq!(requires(Some("Metadata-Version: 2.4"), None, ""), Some(Vec::new()));
        assert_eq!(requires(Some("Metadata-Version: 2.4\nDynamic: requires-dist"), None, ""), None);
        let of_setuptools = Sdist { setup_py: Some(String::new()), has_egg_info: true, ..Sdist::default() };
        assert_eq!(Metadata::of_sdist(&of_setuptools).unwrap().requires, Some(Vec::new()));
    }
}
