//! Where a build's size and time went.

use indicatif::DecimalBytes;

use crate::build::Cost;
use crate::host::Terminal;

pub fn show(terminal: &Terminal, costs: &[Cost]) {
    let shown: Vec<_> = costs.iter().filter(|cost| cost.bytes >= 100_000 || cost.seconds >= 0.5).collect();
    let width = shown.iter().map(|cost| cost.title.chars().count()).max().unwrap_or_default();
    for (position, cost) in shown.into_iter().enumerate() {
        let size = if cost.bytes > 0 { DecimalBytes(cost.bytes).to_string() } else { String::new() };
        let time = if cost.was_kept { "cached".into() } else { format!("{:.1} s", cost.seconds) };
        terminal
            .status(if position == 0 { "Spent" } else { "" }, format!("{:width$} {size:>10} {time:>8}", cost.title));
    }
}
