//! Parses Debian package versions and orders them as dpkg does (Debian Policy 5.6.12).

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use crate::model::serde_as_text;

/// A Debian package version, such as `1:2.39-0ubuntu8`.
#[derive(Clone, Debug)]
pub struct DebVersion(Box<str>);

serde_as_text!(DebVersion);

impl DebVersion {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the epoch, the upstream version and the revision.
    fn parts(&self) -> [&str; 3] {
        let (epoch, rest) = self.0.split_once(':').unwrap_or(("", &self.0));
        let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
        [epoch, upstream, revision]
    }
}

/// Compares one part of two versions, alternating between runs of non-digits and runs of digits.
fn compare_part(mut left: &str, mut right: &str) -> Ordering {
    /// Removes and returns the leading digits of `text` if `wants_digits` is true, and its leading
    /// non-digits otherwise.
    fn take_run<'a>(text: &mut &'a str, wants_digits: bool) -> &'a str {
        let (run, rest) = text.split_at(
            text.find(|c: char| c.is_ascii_digit() != wants_digits)
                .unwrap_or(text.len()),
        );
        *text = rest;
        run
    }
    // `~` sorts before the end of a run, and letters sort before punctuation.
    fn weights(run: &str) -> impl Iterator<Item = i32> {
        let weight = |byte: u8| match byte {
            b'~' => -1,
            _ if byte.is_ascii_alphabetic() => byte.into(),
            _ => i32::from(byte) + 256,
        };
        run.bytes().map(weight).chain([0])
    }
    while !left.is_empty() || !right.is_empty() {
        let by_text = weights(take_run(&mut left, false)).cmp(weights(take_run(&mut right, false)));
        let left_digits = take_run(&mut left, true).trim_start_matches('0');
        let right_digits = take_run(&mut right, true).trim_start_matches('0');
        // Numbers may overflow any integer type, so compare their lengths and then their digits.
        let order =
            by_text.then((left_digits.len(), left_digits).cmp(&(right_digits.len(), right_digits)));
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

impl Ord for DebVersion {
    fn cmp(&self, other: &Self) -> Ordering {
        let orders = self
            .parts()
            .into_iter()
            .zip(other.parts())
            .map(|(left, right)| compare_part(left, right));
        orders.fold(Ordering::Equal, Ordering::then)
    }
}

impl PartialOrd for DebVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for DebVersion {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for DebVersion {}

impl FromStr for DebVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || ".+-:~".contains(c);
        if text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(allowed) {
            Ok(Self(text.into()))
        } else {
            Err(format!("`{text}` is not a package version"))
        }
    }
}

impl fmt::Display for DebVersion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
