//! Parses a Dockerfile into instructions, handling comments, line continuations, flags and
//! here-documents.

use strum::VariantNames;

use crate::model::{Error, Result, closest_match, pattern};

const MAX_INSTRUCTIONS: usize = 1000;
/// The limit on words outside comments. It bounds the import's time, because each word may be
/// validated by parsing a trial recipe (cudabox's YAML file).
const MAX_WORDS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, VariantNames)]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Keyword {
    Add,
    Arg,
    Cmd,
    Copy,
    Entrypoint,
    Env,
    Expose,
    From,
    Healthcheck,
    Label,
    Maintainer,
    Onbuild,
    Run,
    Shell,
    Stopsignal,
    User,
    Volume,
    Workdir,
}

/// One Dockerfile instruction, before its variables are expanded.
#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    pub line: usize,
    pub keyword: Keyword,
    /// The name and value of each `--name=value`.
    pub flags: Vec<(String, String)>,
    /// The arguments after the flags, joined into one line.
    pub text: String,
    pub heredocs: Vec<Heredoc>,
    /// Whether the instruction spans several lines through the escape character.
    pub spans_several_lines: bool,
}

/// A here-document that follows an instruction.
#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    pub name: String,
    /// Whether variables in the body are expanded. They are unless the name is quoted.
    pub expands: bool,
    /// The lines of the body, each ending in a newline.
    pub body: String,
}

/// A parsed Dockerfile.
pub struct Dockerfile {
    pub escape: char,
    pub instructions: Vec<Instruction>,
}

impl Instruction {
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags
            .iter()
            .find(|(flag, _)| flag == name)
            .map(|(_, value)| value.as_str())
    }

    /// Parses the instruction inside an `ONBUILD`.
    pub fn trigger(&self) -> Result<Self> {
        let inner_instruction = parse_instruction(self.line, &self.text)?;
        if matches!(
            inner_instruction.keyword,
            Keyword::From | Keyword::Maintainer | Keyword::Onbuild
        ) {
            return Err(line_error(
                self.line,
                format!("ONBUILD cannot hold {}", inner_instruction.keyword),
                "remove that line",
            ));
        }
        Ok(Self {
            heredocs: self.heredocs.clone(),
            spans_several_lines: self.spans_several_lines,
            ..inner_instruction
        })
    }

    /// Returns the arguments if they are in exec form, as in `["a", "b"]`. Docker treats anything
    /// that is not such JSON as shell form.
    pub fn list(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.text).ok()
    }
}

/// Returns an error about a line of the Dockerfile. It does not quote the line, which may hold a
/// password.
pub fn line_error(line: usize, what: impl AsRef<str>, fix: impl Into<String>) -> Error {
    Error::input(
        format!("line {line} of the Dockerfile: {}", what.as_ref()),
        fix,
    )
}

/// Parses a Dockerfile whose line endings are `\n`.
pub fn parse(text: &str) -> Result<Dockerfile> {
    // Parser directives, such as `# escape=`, count only at the top of the file.
    let mut directives = text
        .lines()
        .map_while(|line| pattern!(r"^\s*#\s*(\w+)\s*=\s*(\S+)").groups(line).next());
    let escape = if directives
        .any(|directive| directive[0].eq_ignore_ascii_case("escape") && directive[1] == "`")
    {
        '`'
    } else {
        '\\'
    };
    let is_content =
        |(_, line): &(usize, &str)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    let mut lines = (1..).zip(text.lines());
    let mut instructions = Vec::new();
    let mut word_count = 0;
    while let Some((number, first)) = lines.find(is_content) {
        if instructions.len() == MAX_INSTRUCTIONS {
            return Err(line_error(
                number,
                format!("import reads at most {MAX_INSTRUCTIONS} instructions"),
                "split the file",
            ));
        }
        let mut joined = String::new();
        let mut last_line = first;
        while let Some(start) = last_line.trim_end_matches([' ', '\t']).strip_suffix(escape) {
            joined += start;
            last_line = lines.find(is_content).map_or("", |(_, line)| line);
        }
        let spans_several_lines = !joined.is_empty();
        let mut instruction = Instruction {
            spans_several_lines,
            ..parse_instruction(number, (joined + last_line).trim())?
        };
        let may_have_heredoc = matches!(
            instruction.keyword,
            Keyword::Run | Keyword::Copy | Keyword::Add | Keyword::Onbuild
        );
        if may_have_heredoc && instruction.list().is_none() {
            for word in split_words(&instruction.text, escape) {
                instruction
                    .heredocs
                    .extend(read_heredoc(number, word, &mut lines)?);
            }
        }
        // Comments have been removed by now, so they may hold any characters.
        let flags = instruction.flags.iter().map(|(_, value)| value);
        for text in instruction
            .heredocs
            .iter()
            .map(|heredoc| &heredoc.body)
            .chain(flags)
            .chain([&instruction.text])
        {
            word_count += text
                .split([' ', '\t', '\n', ';', '&'])
                .filter(|word| !word.is_empty())
                .count();
            if word_count > MAX_WORDS {
                return Err(line_error(
                    number,
                    format!("import reads at most {MAX_WORDS} words"),
                    "move some into a script",
                ));
            }
            // U+FFFD is the replacement character, which stands for bytes that were not UTF-8.
            if text.contains('\u{fffd}') {
                return Err(line_error(
                    number,
                    "this is not UTF-8 text",
                    "save the file as UTF-8",
                ));
            }
            if text.contains(|c: char| c.is_control() && c != '\t' && c != '\n') {
                return Err(line_error(
                    number,
                    "this holds a control character",
                    r"have printf write it, as in `\033`",
                ));
            }
        }
        instructions.push(instruction);
    }
    Ok(Dockerfile {
        escape,
        instructions,
    })
}

/// Parses the keyword and flags of an instruction whose lines have been joined.
fn parse_instruction(line: usize, joined: &str) -> Result<Instruction> {
    let (word, mut rest) = first_word(joined);
    let keyword = word.parse().map_err(|_| {
        let known = Keyword::VARIANTS.iter().copied();
        let fix = match closest_match(&format!("{word:.20}").to_uppercase(), known) {
            Some(suggestion) => format!("did you mean `{suggestion}`?"),
            None if word.contains('\u{a0}') => "replace the no-break space with a plain one".into(),
            None if word.contains('\x1b') => "remove the terminal's colour codes".into(),
            None => "if it continues the line before, end that one with `\\`".into(),
        };
        line_error(line, "this does not start with an instruction", fix)
    })?;
    let mut flags = Vec::new();
    while let (word, after) = first_word(rest)
        && let Some(flag) = word.strip_prefix("--")
    {
        let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
        flags.push((name.to_lowercase(), value.to_owned()));
        rest = after;
    }
    if rest.is_empty() {
        return Err(line_error(
            line,
            format!("{keyword} has nothing after it"),
            "complete it, or remove it",
        ));
    }
    Ok(Instruction {
        line,
        keyword,
        flags,
        text: rest.into(),
        heredocs: Vec::new(),
        spans_several_lines: false,
    })
}

/// Splits an argument of `ARG` into its name and its default value.
pub fn split_arg(word: &str) -> (&str, Option<&str>) {
    match word.split_once('=') {
        Some((name, default)) => (name, Some(default)),
        None => (word, None),
    }
}

/// Splits `text` into its first word and the rest.
pub fn first_word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t'])
        .map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Reads a here-document's body from `lines`, if `word` starts one.
fn read_heredoc<'a>(
    line: usize,
    word: &str,
    lines: &mut impl Iterator<Item = (usize, &'a str)>,
) -> Result<Option<Heredoc>> {
    // Matches `<<EOF` and `<<-"EOF"`. The groups are the dash, the opening quote and the name.
    let Some(opening) = pattern!(r#"^\d*<<(-?)(["']?)([\w.-]+)["']?$"#)
        .groups(word)
        .next()
    else {
        return Ok(None);
    };
    let strips_tabs = opening[0] == "-";
    let expands = opening[1].is_empty();
    let name = opening[2];
    let mut body = String::new();
    for (_, text) in lines {
        let text = if strips_tabs {
            text.trim_start_matches('\t')
        } else {
            text
        };
        if text == name {
            return Ok(Some(Heredoc {
                name: name.into(),
                expands,
                body,
            }));
        }
        body.extend([text, "\n"]);
    }
    Err(line_error(
        line,
        "this here-document never ends",
        format!("add a line that is just `{name}`, with no blank before or after it"),
    ))
}

/// Splits `text` at whitespace outside quotes. The words keep their quotes.
pub fn split_words(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let is_separator = |c: char| {
        match (std::mem::take(&mut is_escaped), quote) {
            (true, _) => {}
            (_, Some(open)) if c == open => quote = None,
            _ if c == escape && quote != Some('\'') => is_escaped = true,
            (_, None) if c == '"' || c == '\'' => quote = Some(c),
            (_, None) => return c.is_whitespace(),
            _ => {}
        }
        false
    };
    text.split(is_separator)
        .filter(|word| !word.is_empty())
        .collect()
}
