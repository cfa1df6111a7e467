//! Locks a conda environment, and the Python packages that go on top of it. Start reading at
//! `locking`.
//!
//! A channel is a repository of conda packages, with one folder, called a subdir, for each platform.
//! A subdir's index is its repodata, which is either one JSON file or one shard for each name.

mod candidates;
mod distributions;
mod entry;
mod explicit;
mod index;
mod index_file;
mod locking;
mod outdated;
mod pip;
mod remote_file;
mod repodata;
mod solver;
#[cfg(test)]
mod tests;

pub use distributions::provided_packages;

use crate::host::settings::Settings;
use crate::host::store::Download;
use crate::model::conda::ChannelName;
use crate::model::{RedactedUrl, Result};
use crate::plan::lock::CondaPackage;

/// Returns where this machine gets a locked package.
pub fn conda_download(settings: &Settings, package: &CondaPackage) -> Result<Download> {
    let CondaPackage {
        channel,
        subdir,
        file,
        ..
    } = package;
    let address = package_url(settings, channel, subdir.as_str(), file.as_str())?;
    Ok(Download::new(package.blob, address))
}

fn package_url(
    settings: &Settings,
    channel: &ChannelName,
    subdir: &str,
    file: &str,
) -> Result<RedactedUrl> {
    Ok(settings.channel(channel)?.join(&format!("{subdir}/{file}")))
}
