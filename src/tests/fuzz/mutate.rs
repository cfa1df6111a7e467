//! A small mutation fuzzer. It mutates an input, runs the target, keeps inputs that give a new
//! outcome, and shrinks an input that panics.

use std::collections::HashSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{env, iter};

const MAX_CHARS: usize = 20_000;
/// The most inputs that are kept for further mutation.
const MAX_CORPUS_SIZE: usize = 500;

/// Tokens to insert, separated by `¦`: the punctuation of every format that cudabox parses, and
/// characters that are easily mishandled.
const TOKENS: &str = "\n¦\r¦\t¦ ¦\\\n¦\\¦\"¦'¦`¦$¦$$¦${¦}¦{¦[¦]¦(¦)¦$(id)¦#¦: ¦:¦- ¦-¦,¦|¦ && ¦;¦=¦==¦>=¦<<¦<<E\n¦\nE\n¦*¦&a ¦*a¦!¦?¦.¦..¦/¦\
    ~¦+¦@¦%¦://¦\\n¦\\u001b[2J¦\\0¦\0¦\x1b[2J¦\x1b]0;a\x07¦\x7f¦\u{85}¦\u{9b}¦\u{a0}¦\u{2028}¦\u{feff}¦\u{ffff}¦é¦显¦İ¦٣¦🚀¦\
    \\nRUN planted ¦null¦true¦[]¦{}¦\"\"";
/// Replacements for numbers, including ones that overflow.
const NUMBERS: [&str; 10] = [
    "",
    "0",
    "00",
    "1",
    "7",
    "13",
    "999",
    "4294967295",
    "4294967296",
    "99999999999999999999",
];

/// The SplitMix64 pseudo-random number generator.
struct SplitMix64(u64);

impl SplitMix64 {
    /// Returns a random number in `0..end`.
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % end as u64) as usize
    }

    fn choose<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// Returns the run of characters that satisfy `is_inside` at or after a random position.
    fn random_span(&mut self, text: &[char], is_inside: fn(&char) -> bool) -> Range<usize> {
        let from = self.below(text.len() + 1);
        let at = from + text[from..].iter().take_while(|c| !is_inside(c)).count();
        let before = text[..at].iter().rev().take_while(|c| is_inside(c)).count();
        let after = text[at..].iter().take_while(|c| is_inside(c)).count();
        at - before..at + after
    }

    /// Applies one random edit to `text`. Some edits copy material from `other`.
    fn mutate(&mut self, text: &mut Vec<char>, other: &[char], tokens: &[&str]) {
        let in_line: fn(&char) -> bool = |c| *c != '\n';
        // An edit works on an alphanumeric run, a word or a line.
        let units: [fn(&char) -> bool; 3] =
            [|c| c.is_alphanumeric(), |c| !c.is_whitespace(), in_line];
        let unit = *self.choose(&units);
        let at = self.below(text.len() + 1);
        let span = self.random_span(text, unit);

        let (range, new): (_, Vec<char>) = match self.below(9) {
            // Delete a few characters.
            0 => (at..text.len().min(at + 1 + self.below(8)), Vec::new()),
            // Delete the span.
            1 => (span, Vec::new()),
            // Insert a token anywhere.
            2 => (at..at, self.choose(tokens).chars().collect()),
            // Insert a token after the span.
            3 => (span.end..span.end, self.choose(tokens).chars().collect()),
            // Replace the span with a token.
            4 => (span, self.choose(tokens).chars().collect()),
            // Replace a number.
            5 => (
                self.random_span(text, char::is_ascii_digit),
                self.choose(&NUMBERS).chars().collect(),
            ),
            // Replace the span with one from the other input.
            6 => (span, other[self.random_span(other, unit)].into()),
            // Insert a line of the other input.
            7 => (
                span.end..span.end,
                ['\n']
                    .iter()
                    .chain(&other[self.random_span(other, in_line)])
                    .copied()
                    .collect(),
            ),
            // Repeat the span.
            _ => (span.clone(), text[span].repeat(2 + self.below(30))),
        };
        text.splice(range, new);
        text.truncate(MAX_CHARS);
    }
}

/// Runs `target` on `inputs` mutations of `seeds`. `target` must panic if it finds a bug, and
/// otherwise return a summary of the outcome, by which new behaviour is recognised.
pub fn fuzz(inputs: usize, seeds: Vec<String>, target: impl Fn(&str) -> String) {
    let setting = |name| {
        env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect("a whole number"))
    };
    let limit = setting("CUDABOX_FUZZ_SECONDS").map(Duration::from_secs);
    let mut random = SplitMix64(setting("CUDABOX_FUZZ_SEED").unwrap_or(1));
    let run =
        |text: &[char]| catch_unwind(AssertUnwindSafe(|| target(&String::from_iter(text)))).ok();
    let mut corpus: Vec<Vec<char>> = seeds.iter().map(|seed| seed.chars().collect()).collect();
    let tokens = Vec::from_iter(TOKENS.split('¦'));
    let mut outcomes = HashSet::new();

    let start = Instant::now();
    let mut count = 0;
    while limit.map_or(count < inputs, |limit| start.elapsed() < limit) {
        // Half of the inputs start from a seed, because most of the kept inputs no longer parse.
        let parents = if random.below(2) == 0 {
            &corpus[..seeds.len()]
        } else {
            &corpus
        };
        let mut text = random.choose(parents).clone();
        for _ in 0..*random.choose(&[1, 1, 2, 3, 8]) {
            let other = random.choose(&corpus);
            random.mutate(&mut text, other, &tokens);
        }
        let Some(outcome) = run(&text) else {
            panic!(
                "input {count} fails; the smallest failing input is {:?}",
                String::from_iter(shrink(text, |text| run(text).is_none()))
            );
        };
        if corpus.len() < MAX_CORPUS_SIZE && outcomes.insert(outcome) {
            corpus.push(text);
        }
        count += 1;
    }
    assert!(
        outcomes.len() > 1,
        "every input had the same outcome, so none reached the parser"
    );
    println!("{count} inputs, {} kinds of outcome", outcomes.len());
}

/// Removes ever smaller chunks from `text` for as long as it still fails.
fn shrink(mut text: Vec<char>, fails: impl Fn(&[char]) -> bool) -> Vec<char> {
    for length in iter::successors(Some(text.len()), |length| {
        (*length > 1).then_some(length / 2)
    }) {
        let mut at = 0;
        while at < text.len() {
            let shorter = [&text[..at], &text[text.len().min(at + length)..]].concat();
            if fails(&shorter) {
                text = shorter
            } else {
                at += length
            }
        }
    }
    text
}
