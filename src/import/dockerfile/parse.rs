//! A Dockerfile's text as instructions: comments, continued lines, flags and here-documents.

use crate::model::{Error, Result, nearest, pattern};

const MAX_INSTRUCTIONS: usize = 1000;
/// Outside comments. Each may be tried on the recipe's parser.
const MAX_WORDS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::VariantNames)]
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

#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    pub line: usize,
    pub keyword: Keyword,
    /// Each `--name=value`.
    pub flags: Vec<(String, String)>,
    /// What follows the flags, on one line.
    pub text: String,
    pub heredocs: Vec<Heredoc>,
    pub is_continued: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    pub name: String,
    /// Whether variables in it are replaced, as they are unless its name is quoted.
    pub expands: bool,
    /// Each line with its end.
    pub body: String,
}

pub struct Dockerfile {
    pub escape: char,
    pub instructions: Vec<Instruction>,
}

impl Instruction {
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// The instruction that an `ONBUILD` holds.
    pub fn trigger(&self) -> Result<Self> {
        let inner = instruction(self.line, &self.text)?;
        if matches!(inner.keyword, Keyword::From | Keyword::Maintainer | Keyword::Onbuild) {
            return Err(mistake(self.line, format!("ONBUILD cannot hold {}", inner.keyword), "remove that line"));
        }
        Ok(Self { heredocs: self.heredocs.clone(), is_continued: self.is_continued, ..inner })
    }

    /// The words of `["a", "b"]`. Docker takes anything that is not such JSON for a shell's line.
    pub fn list(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.text).ok()
    }
}

/// Messages name the line and do not quote it, since it may hold a password.
pub fn mistake(line: usize, what: impl AsRef<str>, fix: impl Into<String>) -> Error {
    Error::input(format!("line {line} of the Dockerfile: {}", what.as_ref()), fix)
}

/// `text` has only `\n` for its line ends.
pub fn parse(text: &str) -> Result<Dockerfile> {
    let mut directives = text.lines().map_while(|line| pattern!(r"^\s*#\s*(\w+)\s*=\s*(\S+)").groups(line).next());
    let escape = if directives.any(|it| it[0].eq_ignore_ascii_case("escape") && it[1] == "`") { '`' } else { '\\' };
    let is_content = |(_, line): &(usize, &str)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    let mut lines = (1..).zip(text.lines());
    let (mut instructions, mut words) = (Vec::new(), 0);
    while let Some((number, first)) = lines.find(is_content) {
        if instructions.len() == MAX_INSTRUCTIONS {
            return Err(mistake(number, format!("import reads at most {MAX_INSTRUCTIONS} instructions"), "split it"));
        }
        let (mut whole, mut last) = (String::new(), first);
        while let Some(start) = last.trim_end_matches([' ', '\t']).strip_suffix(escape) {
            whole += start;
            last = lines.find(is_content).map_or("", |(_, line)| line);
        }
        let is_continued = !whole.is_empty();
        let mut instruction = Instruction { is_continued, ..instruction(number, (whole + last).trim())? };
        let may_have_heredoc =
            matches!(instruction.keyword, Keyword::Run | Keyword::Copy | Keyword::Add | Keyword::Onbuild);
        if may_have_heredoc && instruction.list().is_none() {
            for word in split(&instruction.text, escape) {
                instruction.heredocs.extend(heredoc(number, word, &mut lines)?);
            }
        }
        // What stood in a comment does no harm.
        let flags = instruction.flags.iter().map(|(_, value)| value);
        for text in instruction.heredocs.iter().map(|it| &it.body).chain(flags).chain([&instruction.text]) {
            words += text.split([' ', '\t', '\n', ';', '&']).filter(|word| !word.is_empty()).count();
            if words > MAX_WORDS {
                return Err(mistake(
                    number,
                    format!("import reads at most {MAX_WORDS} words"),
                    "move some into a script",
                ));
            }
            if text.contains('\u{fffd}') {
                return Err(mistake(number, "this is not UTF-8 text", "save the file as UTF-8"));
            }
            if text.contains(|c: char| c.is_control() && c != '\t' && c != '\n') {
                return Err(mistake(number, "this holds a control character", r"have printf write it, as in `\033`"));
            }
        }
        instructions.push(instruction);
    }
    Ok(Dockerfile { escape, instructions })
}

fn instruction(line: usize, whole: &str) -> Result<Instruction> {
    let (word, mut rest) = first_word(whole);
    let keyword = word.parse().map_err(|_| {
        let known = <Keyword as strum::VariantNames>::VARIANTS.iter().copied();
        let fix = match nearest(&format!("{word:.20}").to_uppercase(), known) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None if word.contains('\u{a0}') => "replace the no-break space with a plain one".into(),
            None if word.contains('\x1b') => "remove the terminal's colour codes".into(),
            None => "if it continues the line before, end that one with `\\`".into(),
        };
        mistake(line, "this does not start with an instruction", fix)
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
        return Err(mistake(line, format!("{keyword} has nothing after it"), "complete it, or remove it"));
    }
    Ok(Instruction { line, keyword, flags, text: rest.into(), heredocs: Vec::new(), is_continued: false })
}

pub fn first_word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t']).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Takes the body from `lines`, if `word` opens one.
fn heredoc<'a>(line: usize, word: &str, lines: &mut impl Iterator<Item = (usize, &'a str)>) -> Result<Option<Heredoc>> {
    let Some(opening) = pattern!(r#"^\d*<<(-?)(["']?)([\w.-]+)["']?$"#).groups(word).next() else { return Ok(None) };
    let (strips_tabs, expands, name) = (opening[0] == "-", opening[1].is_empty(), opening[2]);
    let mut body = String::new();
    for (_, text) in lines {
        let text = if strips_tabs { text.trim_start_matches('\t') } else { text };
        if text == name {
            return Ok(Some(Heredoc { name: name.into(), expands, body }));
        }
        body.extend([text, "\n"]);
    }
    Err(mistake(
        line,
        "this here-document never ends",
        format!("add a line that is just `{name}`, with no blank before or after it"),
    ))
}

/// At blanks outside quotes. The words keep their quotes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = |c: char| {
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
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}
