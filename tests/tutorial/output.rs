//! Compares the output that a page shows with what a command really printed.

/// A number before one of these words is a measurement, which may change from run to run.
const UNITS: [&str; 8] = ["B", "kB", "MB", "GB", "ms", "s", "debs", "wheels"];

/// Returns the first line of `shown` that `printed` lacks. The lines must appear in the same order,
/// but `printed` may have others between them, such as progress messages.
pub fn first_missing_line<'a>(shown: &[&'a str], printed: &str) -> Option<&'a str> {
    let mut printed = printed.lines();
    shown
        .iter()
        .copied()
        .find(|shown| !printed.any(|printed| lines_agree(shown, printed)))
}

fn lines_agree(shown: &str, printed: &str) -> bool {
    let shown = stable_words(shown);
    let printed = stable_words(printed);
    // A layer that the page shows being built may be in the cache from an earlier test run.
    printed == shown || printed.strip_suffix(&["cached"]) == Some(&shown)
}

/// Returns the words of a line, without versions, sizes, times and counts of packages.
fn stable_words(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    let mut rest = line
        .split([' ', '(', ')', ','])
        .filter(|word| !word.is_empty())
        .peekable();
    while let Some(word) = rest.next() {
        let is_measurement =
            word.parse::<f64>().is_ok() && rest.next_if(|next| UNITS.contains(next)).is_some();
        if !is_measurement && !has_version(word) {
            words.push(word);
        }
    }
    words
}

fn has_version(word: &str) -> bool {
    word.as_bytes()
        .windows(3)
        .any(|it| it[0].is_ascii_digit() && it[1] == b'.' && it[2].is_ascii_digit())
}

#[test]
fn versions_and_measurements_may_differ() {
    for (shown, printed) in [
        ("Built a (722.83 MB) in 70 s", "  Built a (1.2 GB) in 3 s"),
        ("CUDA 13.0.3 (148 debs)", "CUDA 13.0.4 (150 debs)"),
        ("+ ninja 1.11.1-2~deb12u1", "+ ninja 1.12.0-1"),
        ("Step 1  2.56 kB  2.8 s", "Step 1  2.56 kB  cached"),
    ] {
        assert_eq!(first_missing_line(&[shown], printed), None);
    }
}

#[test]
fn words_counts_and_order_may_not_differ() {
    for (shown, printed) in [
        ("passed nvcc", "failed nvcc"),
        ("1 passed and 2 not tested", "1 passed and 3 not tested"),
        ("CUDA  280 MB  cached", "CUDA  280 MB  8.3 s"),
        ("Hello again", ""),
    ] {
        assert_eq!(first_missing_line(&[shown], printed), Some(shown));
    }
    assert_eq!(first_missing_line(&["a", "b"], "b\na"), Some("b"));
}
