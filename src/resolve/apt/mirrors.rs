//! Finds the URL at which this machine reaches each apt repository.
//!
//! A snapshot archive, such as snapshot.debian.org, serves a repository as it was at a given time.

use std::fs;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use tracing::debug;

use crate::formats::deb::Origin;
use crate::host::settings::Settings;
use crate::model::facts::{Arch, Distro, DistroFamily};
use crate::model::upstream::DEBIAN_SNAPSHOTS;
use crate::model::{LogError, RedactedUrl};
use crate::plan::public_sources::{snapshot_url, ubuntu_archive};

/// The files that list Debian's own apt sources. Other files in `sources.list.d` belong to third
/// parties.
pub const DEBIAN_SOURCE_FILES: [&str; 2] = [
    "/etc/apt/sources.list.d/debian.sources",
    "/etc/apt/sources.list",
];

/// The URLs of Debian's main archive and of its security archive.
type DebianArchives = (RedactedUrl, Option<RedactedUrl>);

/// The URLs of the distro's archive, its security archive and NVIDIA's repository.
pub struct Mirrors {
    distro: RedactedUrl,
    security: RedactedUrl,
    nvidia: RedactedUrl,
    /// Whether the distro's archive is a snapshot, whose indexes may be past their `Valid-Until`.
    pub is_snapshot: bool,
}

impl Mirrors {
    /// Chooses the mirrors for `os`. `base_sources` is the text of the base image's apt source
    /// files, and `date` is the moment that a snapshot should show if one is used.
    pub fn new(
        settings: &Settings,
        os: &Distro,
        arch: Arch,
        base_sources: &[String],
        date: Timestamp,
    ) -> Self {
        // An existing lock may have been resolved against the snapshot that its base names.
        let configured = || configured_debian_mirror(base_sources, |_| true);
        Self::choose(settings, os, arch, configured, date)
    }

    /// Chooses mirrors that show the archives as they are now, for choosing versions.
    ///
    /// A base image that cudabox built from debs names a snapshot, which never gets an update.
    pub fn current(settings: &Settings, os: &Distro, arch: Arch, base_sources: &[String]) -> Self {
        let configured = || configured_debian_mirror(base_sources, |url| !is_dated(url));
        Self::choose(settings, os, arch, configured, Timestamp::now())
    }

    fn choose(
        settings: &Settings,
        os: &Distro,
        arch: Arch,
        configured: impl FnOnce() -> Option<DebianArchives>,
        date: Timestamp,
    ) -> Self {
        let (distro, security) = match (os.family, &settings.debian_mirror) {
            (DistroFamily::Ubuntu, _) => (
                settings
                    .ubuntu_mirror
                    .clone()
                    .unwrap_or_else(|| RedactedUrl::from_trusted(ubuntu_archive(arch))),
                None,
            ),
            (DistroFamily::Debian, Some(mirror)) => (mirror.clone(), None),
            (DistroFamily::Debian, None) => configured().unwrap_or_else(|| {
                let snapshot =
                    |archive| snapshot_url(&settings.debian_snapshots.join(archive), date);
                (snapshot("debian"), Some(snapshot("debian-security")))
            }),
        };
        debug!("the mirror for {os} is {distro}");
        let url = distro.to_string();
        Self {
            is_snapshot: url.starts_with(DEBIAN_SNAPSHOTS)
                || url.starts_with(&settings.debian_snapshots.to_string()),
            security: security.unwrap_or_else(|| distro.with_suffix("-security")),
            nvidia: settings.nvidia_mirror.join(&os.nvidia_folder(arch)),
            distro,
        }
    }

    /// Returns the URL to which the paths of packages with this origin are relative.
    pub fn root(&self, origin: Origin) -> &RedactedUrl {
        match origin {
            Origin::Nvidia => &self.nvidia,
            Origin::DebianSecurity => &self.security,
            _ => &self.distro,
        }
    }
}

/// Returns the URLs of the archive's snapshots at `date` and one day later.
///
/// The second is needed because the last snapshot before `date` may predate a locked package.
pub fn snapshot_urls(settings: &Settings, origin: Origin, date: Timestamp) -> Vec<RedactedUrl> {
    let archive = match origin {
        Origin::Debian => settings.debian_snapshots.join("debian"),
        Origin::DebianSecurity => settings.debian_snapshots.join("debian-security"),
        Origin::Ubuntu => settings.ubuntu_snapshots.clone(),
        _ => return Vec::new(),
    };
    let dates = [date]
        .into_iter()
        .chain(date.checked_add(SignedDuration::from_hours(24)));
    dates.map(|date| snapshot_url(&archive, date)).collect()
}

/// Returns the Debian mirror that the base image's apt uses, or else this machine's.
fn configured_debian_mirror(
    base_sources: &[String],
    is_usable: fn(&RedactedUrl) -> bool,
) -> Option<DebianArchives> {
    let machine_sources: Vec<_> = DEBIAN_SOURCE_FILES
        .iter()
        .filter(|path| Path::new(path).exists())
        .filter_map(|path| fs::read_to_string(path).ok_or_log("read this machine's apt sources"))
        .collect();
    // A base image that cudabox built from debs points to the slow snapshot archive, so any other
    // mirror wins.
    let mirrors = [base_sources, &machine_sources]
        .into_iter()
        .filter_map(|files| debian_mirror_in(files, is_usable));
    mirrors.min_by_key(|(archive, _)| archive.to_string().starts_with(DEBIAN_SNAPSHOTS))
}

/// Returns whether the URL ends in a snapshot's date, such as `20260228T100000Z` or `20260228`.
fn is_dated(url: &RedactedUrl) -> bool {
    let url = url.to_string();
    let folder = url.trim_end_matches('/').rsplit('/').next();
    let day = folder.and_then(|folder| folder.split('T').next());
    day.is_some_and(|day| day.len() == 8 && day.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Finds the URLs of Debian's main archive and of its security archive in apt source files.
fn debian_mirror_in(
    files: &[String],
    is_usable: fn(&RedactedUrl) -> bool,
) -> Option<DebianArchives> {
    let sources = files.iter().flat_map(|text| parse_sources(text));
    let sources = Vec::from_iter(sources.filter(|(url, _)| is_usable(url)));
    let url_of_suite = |suffix: &str| {
        let source = sources
            .iter()
            .find(|(_, suite)| suite.strip_suffix(suffix).is_some_and(is_debian_release));
        source.map(|(url, _)| url.clone())
    };
    // The main suite has no suffix: `bookworm`, as opposed to `bookworm-security`.
    Some((url_of_suite("")?, url_of_suite("-security")))
}

/// Returns the first URL and suite of each source, in either the one-line or the deb822 format.
fn parse_sources(text: &str) -> Vec<(RedactedUrl, &str)> {
    let first_url = |words: &str| {
        words
            .split_whitespace()
            .find_map(|word| word.parse::<RedactedUrl>().ok())
    };
    let mut sources = Vec::new();
    let mut url = None;
    let mut suite = None;
    for line in text.lines().map(str::trim) {
        match line.split_once([' ', '\t']).unwrap_or((line, "")) {
            // An empty line ends a deb822 stanza.
            ("", _) => {
                url = None;
                suite = None;
            }
            ("URIs:", rest) => url = first_url(rest),
            ("Suites:", rest) => suite = rest.split_whitespace().next(),
            ("deb", rest) => {
                url = first_url(rest);
                suite = rest
                    .split_whitespace()
                    .skip_while(|word| !word.contains("://"))
                    .nth(1);
            }
            _ => {}
        }
        sources.extend(url.clone().zip(suite));
    }
    sources
}

fn is_debian_release(name: &str) -> bool {
    ["stable", "oldstable", "testing", "sid"].contains(&name)
        || Distro::all()
            .iter()
            .any(|os| os.family == DistroFamily::Debian && os.codename == name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::public_sources::public_sources;

    fn mirror_urls(text: &str) -> Option<(String, Option<String>)> {
        debian_mirror_in(&[text.to_owned()], |url| !is_dated(url))
            .map(|(main, security)| (main.to_string(), security.map(|url| url.to_string())))
    }

    #[test]
    fn both_source_formats_give_the_mirror() {
        let expected = Some((
            "http://m.test/debian".into(),
            Some("http://s.test/sec".into()),
        ));
        let lines = "# deb http://old.test/debian bookworm main\n\
            deb [arch=amd64] http://m.test/debian bookworm main\n\
            deb http://s.test/sec bookworm-security main\n";
        let stanzas = "Types: deb\nSuites: trixie-security\nURIs: http://s.test/sec\n\n\
            Types: deb\n# http://old.test\nURIs: http://m.test/debian\n\
            Suites: trixie trixie-updates\n";
        assert_eq!(mirror_urls(lines), expected);
        assert_eq!(mirror_urls(stanzas), expected);
    }

    #[test]
    fn the_snapshot_of_a_bootstrapped_base_is_not_a_current_mirror() {
        let os = Distro::all().iter().find(|os| os.codename == "bookworm");
        let sources = public_sources(os.unwrap(), Arch::Amd64, Timestamp::UNIX_EPOCH);
        assert_eq!(mirror_urls(&sources), None);
        assert!(debian_mirror_in(&[sources], |_| true).is_some());
        let mixed = "deb https://s.test/debian/20260228/ bookworm main\n\
            deb http://m.test/debian bookworm main\n";
        assert_eq!(
            mirror_urls(mixed),
            Some(("http://m.test/debian".into(), None))
        );
    }

    #[test]
    fn an_ubuntu_machine_has_no_debian_mirror() {
        assert_eq!(mirror_urls("deb http://m.test/ubuntu noble main\n"), None);
    }
}
