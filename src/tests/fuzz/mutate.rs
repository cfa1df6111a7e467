//! The loop: mutate, run, keep what ends in a new way, and shrink what panics.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

const MAX_CHARS: usize = 20_000;
const MAX_KEPT: usize = 500;

/// The marks of every grammar that is read, and what is easily mishandled. `¦` parts them.
const MARKS: &str = "\n¦\r¦\t¦ ¦\\\n¦\\¦\"¦'¦`¦$¦$$¦${¦}¦{¦[¦]¦(¦)¦$(id)¦#¦: ¦:¦- ¦-¦,¦|¦ && ¦;¦=¦==¦>=¦<<¦<<E\n¦\nE\n¦*¦&a ¦*a¦!¦?¦.¦..¦/¦\
    ~¦+¦@¦%¦://¦\\n¦\\u001b[2J¦\\0¦\0¦\x1b[2J¦\x1b]0;a\x07¦\x7f¦\u{85}¦\u{9b}¦\u{a0}¦\u{2028}¦\u{feff}¦\u{ffff}¦é¦显¦İ¦٣¦🚀¦\
    \\nRUN planted ¦null¦true¦[]¦{}¦\"\"";
const NUMBERS: [&str; 10] = ["", "0", "00", "1", "7", "13", "999", "4294967295", "4294967296", "99999999999999999999"];

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % end as u64) as usize
    }

    fn one_of<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// Around a random place, the stretch in which `is_inside` holds.
    fn stretch(&mut self, text: &[char], is_inside: fn(&char) -> bool) -> std::ops::Range<usize> {
        let from = self.below(text.len() + 1);
        let at = from + text[from..].iter().take_while(|c| !is_inside(c)).count();
        at - text[..at].iter().rev().take_while(|c| is_inside(c)).count()
            ..at + text[at..].iter().take_while(|c| is_inside(c)).count()
    }

    fn edit(&mut self, text: &mut Vec<char>, other: &[char], marks: &[&str]) {
        let units: [fn(&char) -> bool; 3] = [|c| c.is_alphanumeric(), |c| !c.is_whitespace(), |c| *c != '\n'];
        let unit = *self.one_of(&units);
        let (at, own) = (self.below(text.len() + 1), self.stretch(text, unit));
        let (range, new): (_, Vec<char>) = match self.below(9) {
            0 => (at..text.len().min(at + 1 + self.below(8)), Vec::new()),
            1 => (own, Vec::new()),
            2 => (at..at, self.one_of(marks).chars().collect()),
            3 => (own.end..own.end, self.one_of(marks).chars().collect()),
            4 => (own, self.one_of(marks).chars().collect()),
            5 => (self.stretch(text, char::is_ascii_digit), self.one_of(&NUMBERS).chars().collect()),
            6 => (own, other[self.stretch(other, unit)].into()),
            7 => (own.end..own.end, ['\n'].iter().chain(&other[self.stretch(other, units[2])]).copied().collect()),
            _ => (own.clone(), text[own].repeat(2 + self.below(30))),
        };
        text.splice(range, new);
        text.truncate(MAX_CHARS);
    }
}

/// `target` panics at a fault, and otherwise tells how the input fared.
pub fn fuzz(inputs: usize, seeds: Vec<String>, target: impl Fn(&str) -> String) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a whole number"));
    let limit = setting("CUDABOX_FUZZ_SECONDS").map(Duration::from_secs);
    let mut random = Random(setting("CUDABOX_FUZZ_SEED").unwrap_or(1));
    let run = |text: &[char]| catch_unwind(AssertUnwindSafe(|| target(&String::from_iter(text)))).ok();
    let mut kept: Vec<Vec<char>> = seeds.iter().map(|seed| seed.chars().collect()).collect();
    let (marks, mut outcomes) = (Vec::from_iter(MARKS.split('¦')), HashSet::new());
    let (start, mut count) = (Instant::now(), 0);
    while limit.map_or(count < inputs, |limit| start.elapsed() < limit) {
        // Half start from a seed, since most of what is kept no longer parses.
        let parents = if random.below(2) == 0 { &kept[..seeds.len()] } else { &kept };
        let mut text = random.one_of(parents).clone();
        for _ in 0..*random.one_of(&[1, 1, 2, 3, 8]) {
            let other = random.one_of(&kept);
            random.edit(&mut text, other, &marks);
        }
        let Some(outcome) = run(&text) else {
            panic!("input {count} fails, as does {:?}", String::from_iter(shrunk(text, |text| run(text).is_none())));
        };
        if kept.len() < MAX_KEPT && outcomes.insert(outcome) {
            kept.push(text);
        }
        count += 1;
    }
    assert!(outcomes.len() > 1, "every input ended alike, so none reached the parser");
    println!("{count} inputs, {} kinds of outcome", outcomes.len());
}

fn shrunk(mut text: Vec<char>, fails: impl Fn(&[char]) -> bool) -> Vec<char> {
    for length in std::iter::successors(Some(text.len()), |length| (*length > 1).then_some(length / 2)) {
        let mut at = 0;
        while at < text.len() {
            let shorter = [&text[..at], &text[text.len().min(at + length)..]].concat();
            if fails(&shorter) { text = shorter } else { at += length }
        }
    }
    text
}
