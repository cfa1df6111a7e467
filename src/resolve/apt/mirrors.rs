//! Turns a repository's role into the address that this machine uses for it.

use std::fs;

use jiff::{SignedDuration, Timestamp};

use crate::formats::deb::Origin;
use crate::host::settings::Settings;
use crate::model::RedactedUrl;
use crate::model::facts::{Arch, Distro, Family};
use crate::model::upstream::DEBIAN_SNAPSHOTS;
use crate::plan::public_sources::{dated, ubuntu_archive};

/// Where Debian keeps its own sources. Other files there are third parties'.
pub const DEBIAN_SOURCE_FILES: [&str; 2] = ["/etc/apt/sources.list.d/debian.sources", "/etc/apt/sources.list"];

pub struct Mirrors {
    distro: RedactedUrl,
    security: RedactedUrl,
    nvidia: RedactedUrl,
    /// Snapshots keep serving indexes past their `Valid-Until`.
    pub is_snapshot: bool,
}

impl Mirrors {
    /// `base_sources` is the base image's apt sources, and `date` the moment that a snapshot should show.
    pub fn new(settings: &Settings, os: &Distro, arch: Arch, base_sources: &[String], date: Timestamp) -> Self {
        let (distro, security) = match (os.family, &settings.debian_mirror) {
            (Family::Ubuntu, _) => {
                (settings.ubuntu_mirror.clone().unwrap_or_else(|| RedactedUrl::known(ubuntu_archive(arch))), None)
            }
            (Family::Debian, Some(mirror)) => (mirror.clone(), None),
            (Family::Debian, None) => {
                let of_machine = DEBIAN_SOURCE_FILES.map(|file| fs::read_to_string(file).unwrap_or_default());
                // A base that cudabox bootstrapped names the snapshot archive, for want of a public mirror.
                let found = [base_sources, &of_machine].into_iter().filter_map(debian_mirror_in);
                let of = |archive| dated(&settings.debian_snapshots.join(archive), date);
                found
                    .min_by_key(|(address, _)| address.to_string().starts_with(DEBIAN_SNAPSHOTS))
                    .unwrap_or_else(|| (of("debian"), Some(of("debian-security"))))
            }
        };
        Self {
            is_snapshot: [DEBIAN_SNAPSHOTS, &settings.debian_snapshots.to_string()]
                .iter()
                .any(|it| distro.to_string().starts_with(it)),
            security: security.unwrap_or_else(|| distro.sibling("-security")),
            nvidia: settings.nvidia_mirror.join(&os.nvidia_folder(arch)),
            distro,
        }
    }

    pub fn root(&self, origin: Origin) -> &RedactedUrl {
        match origin {
            Origin::Nvidia => &self.nvidia,
            Origin::DebianSecurity => &self.security,
            _ => &self.distro,
        }
    }
}

/// The repository as it was at `date`, and a day later: a service may have taken its last look before a package came.
pub fn snapshots(settings: &Settings, origin: Origin, date: Timestamp) -> Vec<RedactedUrl> {
    let archive = match origin {
        Origin::Debian => settings.debian_snapshots.join("debian"),
        Origin::DebianSecurity => settings.debian_snapshots.join("debian-security"),
        Origin::Ubuntu => settings.ubuntu_snapshots.clone(),
        _ => return Vec::new(),
    };
    let dates = [date].into_iter().chain(date.checked_add(SignedDuration::from_hours(24)));
    dates.map(|date| dated(&archive, date)).collect()
}

/// Debian's archive and its security archive in apt source files of either format.
fn debian_mirror_in(files: &[String]) -> Option<(RedactedUrl, Option<RedactedUrl>)> {
    let mut sources: Vec<(RedactedUrl, &str)> = Vec::new();
    for text in files {
        let mut stanza = (None, None);
        for line in text.lines().map(str::trim) {
            let address = |words: &str| words.split_whitespace().find_map(|word| word.parse::<RedactedUrl>().ok());
            match line.split_once([' ', '\t']).unwrap_or((line, "")) {
                ("", _) => stanza = (None, None),
                ("URIs:", rest) => stanza.0 = address(rest),
                ("Suites:", rest) => stanza.1 = rest.split_whitespace().next(),
                ("deb", rest) => {
                    stanza = (address(rest), rest.split_whitespace().skip_while(|word| !word.contains("://")).nth(1))
                }
                _ => {}
            }
            if let (Some(address), Some(suite)) = stanza.clone() {
                sources.push((address, suite));
            }
        }
    }
    let find = |suffix: &str| {
        let debian = || Distro::all().iter().filter(|os| os.family == Family::Debian).map(|os| os.codename.as_str());
        let is_debians = |suite: &str| {
            suite
                .strip_suffix(suffix)
                .is_some_and(|name| debian().chain(["stable", "oldstable", "testing", "sid"]).any(|own| own == name))
        };
        sources.iter().find(|(_, suite)| is_debians(suite)).map(|(address, _)| address.clone())
    };
    Some((find("")?, find("-security")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Option<(String, Option<String>)> {
        debian_mirror_in(&[text.to_owned()])
            .map(|(main, security)| (main.to_string(), security.map(|it| it.to_string())))
    }

    #[test]
    fn both_source_formats_give_the_mirror() {
        let expected = Some(("http://m.test/debian".into(), Some("http://s.test/sec".into())));
        let lines = "# deb http://old.test/debian bookworm main\ndeb [arch=amd64] http://m.test/debian bookworm main\ndeb http://s.test/sec bookworm-security main\n";
        let stanzas = "Types: deb\nSuites: trixie-security\nURIs: http://s.test/sec\n\nTypes: deb\n# http://old.test\nURIs: http://m.test/debian\nSuites: trixie trixie-updates\n";
        assert_eq!(found(lines), expected);
        assert_eq!(found(stanzas), expected);
    }

    #[test]
    fn an_ubuntu_machine_has_no_debian_mirror() {
        assert_eq!(found("deb http://m.test/ubuntu noble main\n"), None);
    }
}
