//! Environment markers, such as `; sys_platform == 'linux'`, against the image that a recipe describes.

use std::cell::OnceCell;

use pep508_rs::{ExtraName, MarkerEnvironment, MarkerEnvironmentBuilder, MarkerTree};

use crate::model::facts::Arch;
use crate::model::version::PythonVersion;

/// The parser of markers recurses once for each bracket.
const MAX_DEPTH: i32 = 16;
/// No series of Python has had more.
const LAST_PATCH: u32 = 25;

/// An image, as far as markers can tell.
pub struct Environment {
    arch: Arch,
    python: Option<PythonVersion>,
    /// One for each release of Python that the image may turn out to have.
    possible: OnceCell<Vec<MarkerEnvironment>>,
}

impl Environment {
    /// `python` may be a release, a series, or unknown.
    pub fn new(arch: Arch, python: Option<&PythonVersion>) -> Self {
        let python = python.filter(|version| version.parts().len() > 1).cloned();
        Self { arch, python, possible: OnceCell::new() }
    }

    /// Whether the marker holds with these extras, unless that depends on what is still unknown of Python.
    pub fn holds(&self, marker: &MarkerTree, extras: &[ExtraName]) -> Option<bool> {
        if marker.is_true() {
            return Some(true);
        }
        let possible = self.possible.get_or_init(|| self.every_release());
        let first = marker.evaluate(&possible[0], extras);
        possible.iter().all(|other| marker.evaluate(other, extras) == first).then_some(first)
    }

    pub fn may_hold(&self, marker: &MarkerTree, extras: &[ExtraName]) -> bool {
        self.holds(marker, extras) != Some(false)
    }

    /// What is true of the image, for simplifying other markers.
    pub fn as_marker(&self) -> MarkerTree {
        let mut marker = format!(
            "sys_platform == 'linux' and platform_system == 'Linux' and os_name == 'posix' and platform_machine == '{}' \
             and implementation_name == 'cpython' and platform_python_implementation == 'CPython' and python_version >= '3.8'",
            self.arch.machine()
        );
        if let Some(python) = &self.python {
            marker += &format!(" and python_version == '{}'", python.series());
        }
        marker.parse().expect("names and versions make a marker")
    }

    fn every_release(&self) -> Vec<MarkerEnvironment> {
        let minors = self.python.as_ref().map_or(8..=20, |python| python.minor()..=python.minor());
        let patch = self.python.as_ref().and_then(|python| python.parts().get(2));
        let patches = patch.map_or(0..=LAST_PATCH, |patch| *patch..=*patch);
        minors.flat_map(|minor| patches.clone().map(move |patch| self.release(minor, patch))).collect()
    }

    fn release(&self, minor: u32, patch: u32) -> MarkerEnvironment {
        let version = format!("3.{minor}.{patch}");
        let values = MarkerEnvironmentBuilder {
            implementation_name: "cpython",
            implementation_version: &version,
            os_name: "posix",
            platform_machine: self.arch.machine(),
            platform_python_implementation: "CPython",
            platform_system: "Linux",
            // The kernel is the host's. uv leaves these empty too, when it resolves for an image.
            platform_release: "",
            platform_version: "",
            python_full_version: &version,
            python_version: &format!("3.{minor}"),
            sys_platform: "linux",
        };
        values.try_into().expect("numbers make a version")
    }
}

/// A marker from a file that may hold anything.
pub fn parse(text: &str) -> Option<MarkerTree> {
    let mut depths = text.bytes().scan(0, |depth, byte| {
        *depth += i32::from(byte == b'(') - i32::from(byte == b')');
        Some(*depth)
    });
    if depths.any(|depth| depth > MAX_DEPTH) { None } else { text.parse().ok() }
}
