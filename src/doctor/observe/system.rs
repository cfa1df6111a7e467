//! The OS, kernel and C library, from `os-release`, `lsb_release`, `uname`, `ldd`, collect_env and people's words.

use super::{Observed, Os, agreed, agreed_version};
use crate::model::facts::Distro;
use crate::model::pattern;

pub fn read(text: &str, observed: &mut Observed) {
    observed.wsl = pattern!(r"(?i)microsoft-standard|/usr/lib/wsl|\bWSL ?2?\b").is_in(text);
    let labelled = pattern!(
        r"(?i)^[ \t#*|-]*(?:OS|operating system|system|platform|OS platform[\w ]*|OS version|distro|description)(?: \(.*\))?<is>(.+)",
        r#"^PRETTY_NAME=(.+)"#
    );
    let named = |text| named(text, observed.wsl);
    observed.os = Distro::of_os_release(text)
        .map(Os::Known)
        .or_else(|| labelled.values(text).find_map(|value| named(value).into_iter().next()))
        .or_else(|| agreed(named(text)))
        .or_else(|| by_its_marks(text).filter(|_| !observed.wsl));
    let kernel = pattern!(
        r"\bLinux[ -](?:\S+ )?(\d+\.\d+\.\d+\S*?)(?:-(?:x86_64|aarch64)-with\S*)?(?: |$)",
        r"uname -r\n(\d+\.\d+\.\d+\S*)"
    );
    observed.kernel = agreed(kernel.values(text)).map(String::from);
    let arch = pattern!(
        r"^OS *: .*\b(x86_64|aarch64|arm64)\b",
        r"^Architecture: +(\w+)",
        r"\b(x86_64|aarch64)(?: GNU/Linux|-with-)"
    );
    observed.arch = agreed(arch.values(text).filter_map(|name| name.parse().ok()));
    let glibc = pattern!(r"glibc[- ]?(2\.\d+)", r"^ldd \(.*\) (2\.\d+)");
    let collected = pattern!(r"Libc version *: glibc-(2\.\d+)");
    observed.glibc = agreed_version(collected.values(text)).or_else(|| agreed_version(glibc.values(text)));
}

fn named(text: &str, wsl: bool) -> Vec<Os> {
    // Not after a bracket or a slash, where it is part of a compiler's name, an image's or an address.
    let linux = pattern!(
        r#"(?i)(?:^|[ \t"|:])(ubuntu|pop!_os)[ -]?(\d\d\.(?:04|10))(?:\b|LTS)"#,
        r#"(?i)(?:^|[ \t"|:])(debian|fedora|rocky|centos|almalinux|rhel|red hat enterprise|amazon|linux mint)(?: GNU/Linux| Linux| Stream| Server)?(?: release)? (\d+)\b"#,
        r#"(?i)(?:^|[ \t"|:])(arch) ?linux\b"#,
        r"(?i)\b(manjaro|nixos|gentoo|opensuse)\b"
    );
    let linux = linux.groups(text).map(|groups| {
        let name = groups.join(" ").to_lowercase().replace("red hat enterprise", "rhel");
        Distro::find(&name).map_or(Os::OtherLinux(name), Os::Known)
    });
    let windows = pattern!(
        r"(?i)\bwindows[ -]?(?:1[01]|7|server)\b|microsoft windows|^windows$|\bwin ?1[01]\b|\b(on|my) windows\b"
    );
    let mac = pattern!(
        r"(?i)\bmac ?os\b|\bos ?x\b|^mac\b|\bmacbook|\bapple (m\d|silicon)|\b(on|my|a|m\d) ?mac\b|^darwin\b|\bmac ?(m\d|mini|studio)\b|\bm[1-5] (pro|max|ultra|chip)\b"
    );
    let others = [(windows.is_in(text) && !wsl).then_some(Os::Windows), mac.is_in(text).then_some(Os::Macos)];
    linux.chain(others.into_iter().flatten()).collect()
}

fn by_its_marks(text: &str) -> Option<Os> {
    if pattern!(r"\b[A-Za-z]:\\+\w|\bWDDM +\||\[MSC v\.|win_amd64|cl\.exe|64_\d+\.dll").is_in(text) {
        return Some(Os::Windows);
    }
    pattern!(
        r#"/opt/homebrew/|macosx_\d|/Library/Frameworks/|File "/Users/|-apple-darwin|on darwin$|libcu\w+[.\d]*\.dylib"#
    )
    .is_in(text)
    .then_some(Os::Macos)
}
