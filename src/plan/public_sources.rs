//! Provides the public URLs and suites of the Debian and Ubuntu archives, for an image's own apt.
//!
//! A bootstrapped image is one whose root file system cudabox assembles from debs.

use jiff::Timestamp;

use crate::formats::deb::Origin;
use crate::model::RedactedUrl;
use crate::model::facts::{Arch, Distro, DistroFamily};
use crate::model::upstream::DEBIAN_SNAPSHOTS;

pub fn ubuntu_archive(arch: Arch) -> &'static str {
    match arch {
        Arch::Amd64 => "http://archive.ubuntu.com/ubuntu",
        Arch::Arm64 => "http://ports.ubuntu.com/ubuntu-ports",
    }
}

fn debian_snapshot(archive: &str, date: Timestamp) -> RedactedUrl {
    snapshot_url(
        &RedactedUrl::from_trusted(DEBIAN_SNAPSHOTS).join(archive),
        date,
    )
}

/// Returns the URL of a snapshot archive as it was at `date`.
pub fn snapshot_url(archive: &RedactedUrl, date: Timestamp) -> RedactedUrl {
    archive.join(&date.strftime("%Y%m%dT%H%M%SZ").to_string())
}

pub fn components(family: DistroFamily) -> &'static [&'static str] {
    match family {
        DistroFamily::Debian => &["main", "contrib", "non-free"],
        DistroFamily::Ubuntu => &["main", "restricted", "universe", "multiverse"],
    }
}

/// Returns the release's main, updates and security suites, each with the archive that serves it.
pub fn suites(os: &Distro) -> [(Origin, String); 3] {
    let (main, security) = match os.family {
        DistroFamily::Debian => (Origin::Debian, Origin::DebianSecurity),
        DistroFamily::Ubuntu => (Origin::Ubuntu, Origin::Ubuntu),
    };
    [(main, ""), (main, "-updates"), (security, "-security")]
        .map(|(origin, suffix)| (origin, format!("{}{suffix}", os.codename)))
}

/// Returns the `sources.list` of a bootstrapped image. It has public URLs, never a configured
/// mirror.
pub fn public_sources(os: &Distro, arch: Arch, date: Timestamp) -> String {
    // A snapshot's `Release` file expires, so apt is told not to check its date.
    let line = |(origin, suite)| {
        let source = match origin {
            Origin::Debian => format!("[check-valid-until=no] {}", debian_snapshot("debian", date)),
            Origin::DebianSecurity => format!(
                "[check-valid-until=no] {}",
                debian_snapshot("debian-security", date)
            ),
            _ => ubuntu_archive(arch).to_owned(),
        };
        format!("deb {source} {suite} {}\n", components(os.family).join(" "))
    };
    suites(os).map(line).concat()
}
