//! Reads the version and requirements of a wheel or an sdist without running any of its code.
//!
//! An sdist is a Python source archive. Its build backend is the tool that builds it, such as
//! setuptools.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use pep440_rs::Version;
use serde::Deserialize;

use super::sdist::{BuildBackend, Sdist, Toolchain, read_text};
use crate::model::version::leading_numbers;

/// What a package needs in order to be built and to run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PackageMetadata {
    pub version: Option<Version>,
    /// The run-time requirements, or `None` if only the build backend knows them.
    pub requires: Option<Vec<String>>,
    pub build_requires: Vec<String>,
    pub backend: BuildBackend,
    pub toolchain: Toolchain,
    /// Whether its `setup.py` imports torch.
    pub imports_torch: bool,
}

impl PackageMetadata {
    /// Reads a wheel, or a source archive that has one top-level folder.
    ///
    /// `name` is the file's original name, and `subdirectory` is where the project is in the
    /// archive.
    pub fn read(path: &Path, name: &str, subdirectory: Option<&str>) -> io::Result<Self> {
        if !name.ends_with(".whl") {
            return Self::of_sdist(&Sdist::read(path, name, subdirectory)?);
        }
        Ok(Self::of_wheel(&Self::text_in_wheel(path)?))
    }

    /// Returns the text of a wheel's `METADATA` file.
    pub fn text_in_wheel(path: &Path) -> io::Result<String> {
        let mut zip = zip::ZipArchive::new(BufReader::new(File::open(path)?))?;
        let is_metadata =
            |name: &str| name.ends_with(".dist-info/METADATA") && name.matches('/').count() == 1;
        let position = zip
            .file_names()
            .position(|name| name.is_ok_and(|name| is_metadata(&name)));
        let position = position.ok_or_else(|| io::Error::other("it has no METADATA"))?;
        read_text(&mut zip.by_index(position)?)
    }

    /// Parses the text of a wheel's `METADATA` file.
    pub fn of_wheel(metadata_text: &str) -> Self {
        let version = header_values(metadata_text, "Version").find_map(|text| text.parse().ok());
        Self {
            version,
            requires: Some(
                header_values(metadata_text, "Requires-Dist")
                    .map(String::from)
                    .collect(),
            ),
            ..Self::default()
        }
    }

    pub(super) fn of_sdist(sdist: &Sdist) -> io::Result<Self> {
        let SdistPyProject {
            project,
            build_system,
        } = match &sdist.pyproject {
            // U+FEFF is a byte order mark.
            Some(text) => toml::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                io::Error::other(format!("its pyproject.toml: {}", error.message()))
            })?,
            None if sdist.setup_py.is_some() => SdistPyProject::default(),
            None => return Err(io::Error::other("it has no pyproject.toml and no setup.py")),
        };
        let metadata_text = sdist.pkg_info.as_deref().unwrap_or_default();
        let project_version = project
            .as_ref()
            .and_then(|project| project.version.as_deref());
        let build_system = build_system.unwrap_or_else(BuildSystem::legacy_default);
        Ok(Self {
            version: header_values(metadata_text, "Version")
                .chain(project_version)
                .find_map(|text| text.parse().ok()),
            requires: requirements(sdist, project.as_ref()),
            build_requires: sdist.with_undeclared_tools(build_system.requires),
            backend: BuildBackend {
                name: build_system.build_backend,
                path: build_system.backend_path,
            },
            toolchain: sdist.toolchain(),
            imports_torch: sdist.imports_torch(),
        })
    }
}

/// Returns the value of each header called `name` in a `METADATA` or `PKG-INFO` file.
fn header_values<'a>(metadata_text: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    let headers = metadata_text.lines().take_while(|line| !line.is_empty());
    headers.filter_map(move |line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// Returns an sdist's run-time requirements, or `None` if none of its files states them.
fn requirements(sdist: &Sdist, project: Option<&SdistProject>) -> Option<Vec<String>> {
    let metadata_text = sdist.pkg_info.as_deref().unwrap_or_default();
    let from_pkg_info: Vec<_> = header_values(metadata_text, "Requires-Dist")
        .map(String::from)
        .collect();
    if !from_pkg_info.is_empty() {
        return Some(from_pkg_info);
    }
    // Older setuptools leaves the requirements out of PKG-INFO.
    if let Some(requires_txt) = &sdist.requires_txt {
        return Some(parse_requires_txt(requires_txt));
    }
    if let Some(project) =
        project.filter(|project| !project.dynamic.iter().any(|key| key == "dependencies"))
    {
        let extras = project.optional_dependencies.iter();
        let optional = extras.flat_map(|(extra, lines)| {
            lines
                .iter()
                .map(move |line| with_conditions(line, extra, ""))
        });
        return Some(
            project
                .dependencies
                .iter()
                .cloned()
                .chain(optional)
                .collect(),
        );
    }
    // From version 2.2 on, PKG-INFO is complete except for the fields that it marks as dynamic.
    let is_complete = header_values(metadata_text, "Metadata-Version")
        .any(|version| leading_numbers(version) >= vec![2, 2])
        && !header_values(metadata_text, "Dynamic")
            .any(|name| name.eq_ignore_ascii_case("requires-dist"));
    // setuptools writes no requires.txt for a package that needs nothing.
    (is_complete || sdist.has_egg_info).then(Vec::new)
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct SdistPyProject {
    project: Option<SdistProject>,
    build_system: Option<BuildSystem>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct SdistProject {
    version: Option<String>,
    dependencies: Vec<String>,
    optional_dependencies: BTreeMap<String, Vec<String>>,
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
    /// Returns the build system that pip assumes for a project that declares none.
    fn legacy_default() -> Self {
        Self {
            requires: vec!["setuptools".into()],
            ..Self::default()
        }
    }
}

/// Makes a requirement conditional on an extra and on a marker, either of which may be empty. For
/// example, `pytest` with the extra `test` becomes `pytest ; extra == 'test'`.
fn with_conditions(line: &str, extra: &str, marker: &str) -> String {
    let (requirement, existing_marker) = line.split_once(';').unwrap_or((line, ""));
    let markers = [existing_marker, marker]
        .into_iter()
        .filter(|marker| !marker.is_empty());
    let mut conditions: Vec<_> = markers
        .map(|marker| format!("({})", marker.trim()))
        .collect();
    if !extra.is_empty() {
        conditions.push(format!("extra == '{extra}'"));
    }
    if conditions.is_empty() {
        requirement.into()
    } else {
        format!("{} ; {}", requirement.trim(), conditions.join(" and "))
    }
}

/// Parses setuptools' `requires.txt`, whose section headers are `[EXTRA:MARKER]`.
fn parse_requires_txt(text: &str) -> Vec<String> {
    let mut requirements = Vec::new();
    let mut section = "";
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        if let Some(header) = line
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
        {
            section = header;
        } else {
            let (extra, marker) = section.split_once(':').unwrap_or((section, ""));
            requirements.push(with_conditions(line, extra, marker));
        }
    }
    requirements
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requires(
        metadata_text: Option<&str>,
        requires_txt: Option<&str>,
        project: &str,
    ) -> Option<Vec<String>> {
        let sdist = Sdist {
            pkg_info: metadata_text.map(String::from),
            requires_txt: requires_txt.map(String::from),
            pyproject: Some(project.into()),
            ..Sdist::default()
        };
        PackageMetadata::of_sdist(&sdist).unwrap().requires
    }

    #[test]
    fn requirements_are_found_wherever_a_backend_has_put_them() {
        let metadata_text =
            "Version: 1.0\r\nRequires-Dist: a>1\r\n\r\nRequires-Dist: in the description\r\n";
        assert_eq!(
            requires(Some(metadata_text), Some("b"), "").unwrap(),
            ["a>1"]
        );
        let requires_txt = "a\n\n[:python_version < '3.11']\nb\n[gpu]\nc\n";
        let expected = ["a", "b ; (python_version < '3.11')", "c ; extra == 'gpu'"];
        assert_eq!(
            requires(Some("Version: 1.0"), Some(requires_txt), "").unwrap(),
            expected
        );
        let project = "[project]\ndependencies = ['a']\noptional-dependencies.gpu = ['c; os_name == \"posix\"']";
        assert_eq!(
            requires(None, None, project).unwrap(),
            ["a", "c ; (os_name == \"posix\") and extra == 'gpu'"]
        );
        assert_eq!(
            requires(None, None, "[project]\ndynamic = ['dependencies']"),
            None
        );
    }

    #[test]
    fn missing_requirements_mean_none_only_where_the_format_says_so() {
        assert_eq!(requires(Some("Metadata-Version: 2.1"), None, ""), None);
        assert_eq!(
            requires(Some("Metadata-Version: 2.4"), None, ""),
            Some(Vec::new())
        );
        assert_eq!(
            requires(
                Some("Metadata-Version: 2.4\nDynamic: requires-dist"),
                None,
                ""
            ),
            None
        );
        let of_setuptools = Sdist {
            setup_py: Some(String::new()),
            has_egg_info: true,
            ..Sdist::default()
        };
        assert_eq!(
            PackageMetadata::of_sdist(&of_setuptools).unwrap().requires,
            Some(Vec::new())
        );
    }
}
