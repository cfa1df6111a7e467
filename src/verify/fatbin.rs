//! Reads which GPU architectures a program or library has code for.
//!
//! nvcc embeds GPU code in fat binaries. Each has a 16-byte header, followed by entries that have
//! headers of their own. All numbers are little-endian.

use std::collections::BTreeSet;
use std::ops::Range;

use regex::bytes::Regex;

use crate::model::facts::{CodeArch, Sm};

/// The first 8 bytes of a fat binary: the magic number 0xBA55ED50, version 1 and header size 16.
/// `(?-u)` makes the regex match raw bytes.
const MAGIC_PATTERN: &str = r"(?-u)\x50\xed\x55\xba\x01\x00\x10\x00";
const FATBIN_HEADER_BYTES: usize = 16;
/// The field of a fat binary's header that holds the size of all its entries.
const ENTRIES_SIZE_FIELD: Range<usize> = 8..16;

// The fields of an entry's header.
const KIND_FIELD: Range<usize> = 0..2;
const HEADER_SIZE_FIELD: Range<usize> = 4..8;
const PAYLOAD_SIZE_FIELD: Range<usize> = 8..16;
/// The compute capability, such as 86 for 8.6.
const SM_FIELD: Range<usize> = 28..32;
const FLAGS_FIELD: Range<usize> = 40..44;

const KIND_PTX: u64 = 1;
const KIND_CUBIN: u64 = 2;
/// The flag for the `a` of `9.0a`.
const ARCH_SPECIFIC: u64 = 1 << 20;
/// The flag for the `f` of `10.0f`.
const FAMILY_SPECIFIC: u64 = 1 << 21;

/// Returns the architectures of all the fat binaries in a file, sorted and without duplicates.
pub fn architectures(file: &[u8]) -> Vec<CodeArch> {
    let magic = Regex::new(MAGIC_PATTERN).expect("the regex is a valid literal");
    let mut archs = BTreeSet::new();
    for magic_match in magic.find_iter(file) {
        let mut entries = entries_of(&file[magic_match.start()..]).unwrap_or_default();
        // The magic bytes can occur by chance, so an implausible size or architecture ends the
        // scan.
        while let Some(kind) = read_field(entries, KIND_FIELD)
            && let Some(header_size @ 32..) = read_field(entries, HEADER_SIZE_FIELD)
            && let Some(payload_size) = read_field(entries, PAYLOAD_SIZE_FIELD)
            && let Some(sm @ 10..1000) = read_field(entries, SM_FIELD)
        {
            if kind == KIND_PTX || kind == KIND_CUBIN {
                let suffix = architecture_suffix(entries, header_size);
                archs.insert(CodeArch {
                    sm: Sm(sm as u16),
                    suffix,
                    ptx: kind == KIND_PTX,
                });
            }
            let next_entry_offset = header_size.saturating_add(payload_size) as usize;
            entries = entries.get(next_entry_offset..).unwrap_or_default();
        }
    }
    archs.into_iter().collect()
}

fn entries_of(fatbin: &[u8]) -> Option<&[u8]> {
    let size = read_field(fatbin, ENTRIES_SIZE_FIELD)?;
    fatbin.get(FATBIN_HEADER_BYTES..)?.get(..size as usize)
}

fn architecture_suffix(entry: &[u8], header_size: u64) -> Option<char> {
    if header_size < FLAGS_FIELD.end as u64 {
        return None;
    }
    let flags = read_field(entry, FLAGS_FIELD)?;
    if flags & ARCH_SPECIFIC != 0 {
        Some('a')
    } else if flags & FAMILY_SPECIFIC != 0 {
        Some('f')
    } else {
        None
    }
}

fn read_field(bytes: &[u8], field: Range<usize>) -> Option<u64> {
    Some(
        bytes
            .get(field)?
            .iter()
            .rfold(0, |number, byte| number << 8 | u64::from(*byte)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::join_words;

    #[test]
    fn architecture_specific_ptx_does_not_run_on_later_gpus() {
        let entry = [1 | 48 << 32, 0, 0, 90 << 32, 0, 1 << 20]
            .map(u64::to_le_bytes)
            .concat();
        let code = architectures(
            &[
                b"\x50\xed\x55\xba\x01\x00\x10\x00",
                &48_u64.to_le_bytes()[..],
                &entry,
            ]
            .concat(),
        );
        assert_eq!(join_words(&code, "and"), "9.0a+PTX");
        assert!(code[0].runs_on(Sm(90)) && !code[0].runs_on(Sm(100)));
    }

    proptest::proptest! {
        #![proptest_config(crate::tests::seeded(256))]
        #[test]
        fn a_damaged_fat_binary_yields_no_extra_architectures(
            position in 0..120_usize,
            byte: u8,
            length in 0..=120_usize,
        ) {
            let entry = |kind: u64, sm: u64| {
                [kind | 48 << 32, 0, 0, sm << 32, 0, 0].map(u64::to_le_bytes).concat()
            };
            let start = b"padding.\x50\xed\x55\xba\x01\x00\x10\x00";
            let mut file =
                [start, &96_u64.to_le_bytes()[..], &entry(2, 86), &entry(1, 90)].concat();
            assert_eq!(join_words(architectures(&file), "and"), "8.6 and 9.0+PTX");
            file[position] = byte;
            assert!(architectures(&file).len() <= 2);
            assert!(length == 120 || architectures(&file[..length]).len() < 2);
        }
    }
}
