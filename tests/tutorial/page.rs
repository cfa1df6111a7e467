//! Reads the files and the shell sessions out of a Markdown page of the manual.

/// Something that a page tells its reader to do.
pub enum Step {
    /// A code block with `title="NAME"` after its language.
    SaveFile { name: String, content: String },
    /// A line that starts with `$` in a `console` block.
    Run(ShownCommand),
}

pub struct ShownCommand {
    pub line: String,
    /// The output that the page shows, without the `...` that stands for omitted lines.
    pub output: Vec<String>,
    /// What a following `echo $?` shows, or 0 if there is none.
    pub exit_code: i32,
}

/// Returns the page's steps in order. Other code blocks, such as `sh` ones, are only illustrations.
pub fn parse(markdown: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for block in markdown.split("\n```").skip(1).step_by(2) {
        let (info, body) = block.split_once('\n').expect("a code block is empty");
        if let Some((_, title)) = info.split_once(" title=") {
            steps.push(Step::SaveFile {
                name: title.trim_matches('"').to_owned(),
                content: format!("{body}\n"),
            });
        } else if info == "console" {
            steps.extend(parse_session(body).into_iter().map(Step::Run));
        }
    }
    steps
}

fn parse_session(session: &str) -> Vec<ShownCommand> {
    let mut commands: Vec<ShownCommand> = Vec::new();
    let session = session
        .strip_prefix("$ ")
        .expect("a console block must start with a command");
    for entry in session.split("\n$ ") {
        let (line, output) = entry.split_once('\n').unwrap_or((entry, ""));
        if line == "echo $?" {
            let previous = commands
                .last_mut()
                .expect("`echo $?` must follow a command");
            previous.exit_code = output.parse().expect("`echo $?` must show a number");
            continue;
        }
        commands.push(ShownCommand {
            line: line.to_owned(),
            output: output
                .lines()
                .filter(|line| *line != "...")
                .map(str::to_owned)
                .collect(),
            exit_code: 0,
        });
    }
    commands
}
