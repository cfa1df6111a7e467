//! NVIDIA's deviceQuery sample, old and new.

use super::nvidia_smi::add_card;
use super::{Observed, agreed_version};
use crate::model::pattern;

pub fn read(text: &str, observed: &mut Observed) {
    let card = pattern!(
        r#"Device \d+: "(.+)"\n(?:.*\n){0,3}?.*Major/Minor version number: +(\d+\.\d)"#,
        r#"Device \d+: "(.+)"\n(?:.*\n){0,3}?.*Major revision number: +(\d+)\n.*Minor revision number: +(\d)"#,
        r#"Device \d+: "(.+)""#
    );
    for card in card.groups(text) {
        add_card(observed, card[0], card[1..].join(".").parse().ok());
    }
    let count = pattern!(r"(?:Detected|Found) (\d+) CUDA Capable device").value(text);
    observed.gpu_count = observed.gpu_count.or(count.and_then(|it| it.parse().ok()));
    let level = pattern!(r"CUDA Driver Version(?: / Runtime Version +| = |: +)([1-9]\d?\.\d)\b");
    observed.driver_cuda = observed.driver_cuda.take().or_else(|| agreed_version(level.values(text)));
}
