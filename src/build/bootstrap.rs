//! A base made from locked packages alone, so that no registry is needed.
//!
//! dpkg needs a system to run in, so the packages are first laid out as bare files, and then installed over themselves.

use std::collections::HashSet;
use std::io::{self, Write};

use crate::formats::deb::read_member;
use crate::formats::tar_entries::{self, Member};
use crate::host::docker::hung_up;
use crate::host::store::Store;
use crate::model::facts::Distro;
use crate::model::{Blob, IoContext, Result};
use crate::plan::dockerfile::{Content, Input, stored};
use crate::plan::lock::Deb;

/// These are links into `/usr`, though older packages still name them.
const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

pub fn title(os: &Distro) -> String {
    format!("{os}, from its packages")
}

pub fn commands() -> Vec<String> {
    let commands = [
        "export DEBIAN_FRONTEND=noninteractive",
        "cd /mnt/debs",
        "mkdir -p /etc/dpkg/dpkg.cfg.d /var/lib/dpkg",
        "touch /var/lib/dpkg/status",
        "echo force-unsafe-io > /etc/dpkg/dpkg.cfg.d/container",
        r"printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d",
        "chmod +x /usr/sbin/policy-rc.d",
        "ln -s mawk /usr/bin/awk",
        "dpkg --install --force-depends base-passwd.deb",
        "dpkg --install --force-depends base-files.deb dpkg.deb libc6.deb perl-base.deb",
        "rm /usr/bin/awk",
        "dpkg --install --force-depends mawk.deb debconf.deb",
        "dpkg --unpack --force-depends ./*.deb",
        "dpkg --configure --pending",
        // dash makes these only under fuse-overlayfs, where a file that is replaced and then removed comes back.
        "rm -f /usr/bin/sh.distrib /usr/share/man/man1/sh.distrib.1.gz",
    ];
    commands.map(String::from).into_iter().chain(stored::tidying()).collect()
}

pub fn inputs(debs: &[Deb]) -> Vec<Input> {
    debs.iter()
        .map(|deb| Input { path: format!("debs/{}.deb", deb.name), content: Content::Stored(deb.blob) })
        .collect()
}

/// Writes the packages' files as members of a tar, each under `prefix`.
pub fn lay_out(out: &mut dyn Write, prefix: &str, store: &Store, debs: impl Iterator<Item = Blob>) -> Result<()> {
    let placed = |path: &[u8]| {
        let is_merged = MERGED.iter().any(|name| path.split(|byte| *byte == b'/').next() == Some(name.as_bytes()));
        [prefix.as_bytes(), if is_merged { b"usr/" } else { b"" }, path].concat()
    };
    let mut seen = HashSet::from([placed(b"")]);
    let folders = ["usr".to_owned()].into_iter().chain(MERGED.map(|name| format!("usr/{name}")));
    let folders = folders.map(|path| Member::folder(format!("{prefix}{path}"), 0o755));
    for member in folders.chain(MERGED.map(|name| Member::symlink(format!("{prefix}{name}"), format!("usr/{name}")))) {
        member.write(out, io::empty()).map_err(hung_up)?;
        seen.insert(member.path);
    }
    for deb in debs {
        let path = store.path(&deb.sha256);
        let copied = read_member(store.open(&deb, "a package of the base")?, "data.tar", |archive| {
            tar_entries::each(archive, |mut member, data| {
                member.path = placed(&member.path);
                if member.is_hard_link() {
                    member.link = placed(&member.link);
                }
                if seen.insert(member.path.clone()) { member.write(out, data) } else { Ok(()) }
            })
        });
        match copied {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Err(hung_up(error)),
            other => other.or_cannot("unpack", &path)?,
        }
    }
    Ok(())
}
