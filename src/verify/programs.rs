//! The programs that an image copied from its stages: whether they load there, and have code for its cards.

use regex::bytes::Regex;

use super::bench::Bench;
use super::check::{Check, file_name, labelled};
use crate::host::docker::Exec;
use crate::model::facts::Sm;
use crate::model::{Cause, Result, counted, listed};
use crate::plan::PROGRAMS;

const NAME: &str = "copied";

pub async fn check(bench: &Bench<'_>) -> Result<Option<Check>> {
    if bench.sandbox.container.get(PROGRAMS).await?.is_none() {
        return Ok(None);
    }
    let ran = bench.run(Exec::script(include_str!("probes/programs.sh"), &[PROGRAMS])).await?;
    let count = labelled(&ran.output, "program").count();
    if !ran.succeeded() {
        return Ok(Some(bench.failure(NAME, &ran)));
    }
    let lacking: Vec<_> = labelled(&ran.output, "lacks").take(4).collect();
    if !lacking.is_empty() {
        let fix =
            "add its package under `apt`, copy it too, or link it statically; CUDA's come with `profile: runtime`";
        let cause = if ran.output.contains("needs libcu") { Cause::CudaLibraryMissing } else { Cause::CheckFailed };
        return Ok(Some(Check::failed(
            NAME,
            cause,
            &format!("{}, which the image lacks", listed(lacking, "and")),
            fix,
        )));
    }
    let mut cards =
        Vec::from_iter(bench.recipe.iter().flat_map(|recipe| recipe.cards()).map(|it| (it.to_string(), it.sm)));
    if cards.is_empty() {
        cards.extend(bench.survey.cards.iter().filter_map(|card| Some((format!("the {}", card.name), card.sm?))));
    }
    let mut compiled = 0;
    for path in labelled(&ran.output, "kernels").filter(|_| !cards.is_empty()) {
        let code = kernels(&bench.sandbox.container.get(path).await?.unwrap_or_default());
        compiled += usize::from(!code.is_empty());
        let lacks = |(_, card): &&(String, Sm)| !code.is_empty() && !code.iter().any(|code| code.runs_on(*card));
        if let Some((card, _)) = cards.iter().find(lacks) {
            let what = format!("{} has code for {}, and none for {card}", file_name(path), listed(&code, "and"));
            let fix = "compile it for $CUDAARCHS, which follows the recipe's `targets`";
            return Ok(Some(Check::failed(NAME, Cause::NoKernelImage, &what, fix)));
        }
    }
    let code = format!("; code for {} is in {compiled}", listed(cards.iter().map(|(name, _)| name), "and"));
    let summary =
        format!("the libraries of {} are there{}", counted(count, "program"), if compiled > 0 { &code } else { "" });
    // Later steps may have moved them all.
    Ok((count > 0).then(|| Check::passed(NAME, summary)))
}

/// What the fat binaries in a file hold. Each has a header of 16 bytes, and then entries with their own.
fn kernels(file: &[u8]) -> Vec<crate::model::facts::CodeArch> {
    const PTX: u64 = 1;
    const CUBIN: u64 = 2;
    let number = |bytes: &[u8], at: usize, length: usize| {
        Some(bytes.get(at..at + length)?.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
    };
    let magic = Regex::new(r"(?-u)\x50\xed\x55\xba\x01\x00\x10\x00").expect("a literal pattern");
    let mut code = std::collections::BTreeSet::new();
    for start in magic.find_iter(file).map(|found| &file[found.start()..]) {
        let mut entries =
            number(start, 8, 8).and_then(|size| start.get(16..)?.get(..size as usize)).unwrap_or_default();
        while let [Some(kind), Some(header @ 32..), Some(size), Some(sm @ 10..1000)] =
            [(0, 2), (4, 4), (8, 8), (28, 4)].map(|(at, length)| number(entries, at, length))
        {
            // Two of an entry's flags stand for the `a` and the `f` of `9.0a` and `10.0f`.
            let flags = number(entries, 40, 4).filter(|_| header >= 44).unwrap_or_default();
            let suffix = [(20, 'a'), (21, 'f')].into_iter().find(|(bit, _)| flags >> bit & 1 == 1).map(|(_, it)| it);
            let arch = crate::model::facts::CodeArch { sm: Sm(sm as u16), suffix, ptx: kind == PTX };
            code.extend([PTX, CUBIN].contains(&kind).then_some(arch));
            entries = entries.get(header.saturating_add(size) as usize..).unwrap_or_default();
        }
    }
    code.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ptx_for_one_architecture_runs_on_no_later_card() {
        let entry = [1 | 48 << 32, 0, 0, 90 << 32, 0, 1 << 20].map(u64::to_le_bytes).concat();
        let code = kernels(&[b"\x50\xed\x55\xba\x01\x00\x10\x00", &48_u64.to_le_bytes()[..], &entry].concat());
        assert_eq!(listed(&code, "and"), "9.0a+PTX");
        assert!(code[0].runs_on(Sm(90)) && !code[0].runs_on(Sm(100)));
    }

    proptest::proptest! {
        #![proptest_config(crate::tests::seeded(256))]
        #[test]
        fn a_damaged_fat_binary_gives_no_more_than_it_holds(at in 0..120_usize, byte: u8, length in 0..=120_usize) {
            let entry = |kind: u64, sm: u64| [kind | 48 << 32, 0, 0, sm << 32, 0, 0].map(u64::to_le_bytes).concat();
            let mut file = [b"padding.\x50\xed\x55\xba\x01\x00\x10\x00", &96_u64.to_le_bytes()[..], &entry(2, 86), &entry(1, 90)].concat();
            assert_eq!(listed(kernels(&file), "and"), "8.6 and 9.0+PTX");
            file[at] = byte;
            assert!(kernels(&file).len() <= 2);
            assert!(length == 120 || kernels(&file[..length]).len() < 2);
        }
    }
}
