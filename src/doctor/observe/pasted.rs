//! Text from a file or a pipe, in bounded memory however long it is.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::BinaryBytes;

use crate::model::{Error, Result, pattern, plain};

const LIMIT: u64 = 1 << 30;
/// The start and the end are kept whole. Of what lies between, only telling lines are.
const START: usize = 512 << 10;
const MIDDLE: usize = 1 << 20;
const END: usize = 128 << 10;
/// A longer line is read in pieces.
const LINE: u64 = 16 << 10;
/// How many lines are kept that differ only in their numbers.
const ALIKE: u8 = 16;

pub struct Pasted {
    /// For messages.
    pub name: String,
    pub text: String,
    /// Whether there were more telling lines than are kept.
    pub overflowed: bool,
}

impl Pasted {
    /// `-` is stdin.
    pub fn load(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            return Self::from_reader("stdin", io::stdin().lock());
        }
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| unreadable(&name, &error))?;
        if file.metadata().is_ok_and(|about| about.len() > LIMIT) {
            return Err(too_large(&name));
        }
        Self::from_reader(&name, file)
    }

    /// Whether it is so short that no line can have been passed over.
    pub fn is_whole(&self) -> bool {
        // The limit counts line ends as they were read, and a CRLF has lost a byte since.
        self.text.len() + self.text.lines().count() < START
    }

    /// UTF-8, or UTF-16 with a byte-order mark. Stray bytes become U+FFFD.
    pub fn from_reader(name: &str, source: impl Read) -> Result<Self> {
        let mut source = source.take(LIMIT + 1);
        let mut decoder = DecodeReaderBytesBuilder::new();
        let decoded = decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(&mut source);
        let (text, overflowed) = sift(BufReader::new(decoded)).map_err(|error| unreadable(name, &error))?;
        if source.limit() == 0 {
            return Err(too_large(name));
        }
        Ok(Self { name: name.into(), text, overflowed })
    }
}

fn unreadable(name: &str, error: &io::Error) -> Error {
    Error::input(format!("cannot read {name}: {error}"), "check the path")
}

fn too_large(name: &str) -> Error {
    Error::input(format!("{name} is larger than {}", BinaryBytes(LIMIT)), "pass only its end, as `tail -c 100M` gives")
}

fn sift(mut source: impl BufRead) -> io::Result<(String, bool)> {
    let (mut kept, mut overflowed) = (Vec::new(), false);
    let (mut end, mut end_size) = (VecDeque::<Vec<u8>>::new(), 0);
    let mut shapes = HashMap::new();
    let mut line = Vec::new();
    while source.by_ref().take(LINE).read_until(b'\n', &mut line)? > 0 {
        if kept.len() < START {
            kept.append(&mut line);
            continue;
        }
        end_size += line.len();
        end.push_back(std::mem::take(&mut line));
        while let Some(oldest) = end.pop_front_if(|_| end_size > END) {
            end_size -= oldest.len();
            // Progress bars end their lines with a carriage return.
            for part in String::from_utf8_lossy(&oldest).split('\r').filter(|part| is_telling(part)) {
                let shape = shape(part);
                if shapes.get(&shape) == Some(&ALIKE) {
                    continue;
                }
                overflowed |= kept.len() > START + MIDDLE;
                if !overflowed {
                    *shapes.entry(shape).or_insert(0) += 1;
                    kept.extend(part.trim_end().bytes().chain(*b"\n"));
                }
            }
            line = oldest;
            line.clear();
        }
    }
    kept.extend(end.into_iter().flatten());
    Ok((String::from_utf8_lossy(&kept).replace("\r\n", "\n"), overflowed))
}

/// Two searches for plain words, so that the readers' patterns see only a sliver of a long log.
fn is_telling(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let subject = pattern!(
        "cuda|cudnn|cublas|libcu|cuinit|nvidia|nvcc|nvml|nvrm|nvjit|nccl|gpu|ptx|torch|tensorflow|jax|driver|kernel|gcc",
        "gnu version|clang|python|ubuntu|debian|exception spec|pubkey|signed-by|fabric|nouveau|library_path|system not",
        r"floatn|mathcalls|std_function|cl\.exe|visual (studio|c)|no devices|gencode|libdevice|onnx|xformers|pjrt|nvenc|cuvid|optix"
    );
    let statement = pattern!(
        "err|fail|fatal|warn|no[t _]|n't|unable|unsupported|mismatch|insufficient|incompatible|undefined|invalid|too old",
        "conflicting|missing|blocked|fallen|version|release|available|capabilit|stub|attempted|out of memory|visible_devices|library_path|=>|==|os:|geforce"
    );
    subject.is_in(&line) && statement.is_in(&line)
}

fn shape(line: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(&line.bytes().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>());
    hasher.finish()
}

/// Without what terminals, chat programs and Markdown add to a tool's output.
pub fn tidy(text: &str) -> String {
    let text = text.replace("\r\n", "\n").replace(['`', '\u{feff}', '\u{200b}'], "").replace("**", "");
    let mut text = text.replace(['\u{a0}', '\u{3000}'], " ");
    for (added, meant) in
        [("：", ": "), ("“", "\""), ("”", "\""), ("‘", "'"), ("’", "'"), ("&gt;", ">"), ("&quot;", "\"")]
    {
        text = text.replace(added, meant);
    }
    // Line by line, so that an escape that never ends swallows no more than its own line.
    let lines = text.split(['\n', '\r']).map(|line| plain(line).trim_start_matches("> ").trim_end().to_owned() + "\n");
    lines.collect()
}
