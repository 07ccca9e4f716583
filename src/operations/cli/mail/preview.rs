//! A template rendered as a worker would render it, with no database.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

use crate::common::failure::printable;
use crate::common::text;
use crate::mail::{Mail, Message, RenderRequest, Renderer, Templates};
use crate::operations::cli::summary::Summary;
use crate::operations::cli::terminal::Terminal;
use crate::{Error, Result};

const MAX_VALUES_BYTES: usize = 4 * 1024 * 1024;

#[derive(Args)]
pub(in crate::operations::cli) struct TemplatePreview {
    /// The template's name, such as welcome
    template: String,
    /// The folder of templates
    #[arg(long, value_name = "DIR")]
    templates: PathBuf,
    /// A file with the values as one JSON object, or - for standard input
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// The language, such as de-CH
    #[arg(long, default_value = "", hide_default_value = true)]
    locale: String,
    /// What to write [default: by the extension of --output, or else html, or text if there is no HTML]
    #[arg(long, ignore_case = true)]
    format: Option<PreviewFormat>,
    /// The file to write, in place of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PreviewFormat {
    /// The HTML part
    #[value(alias = "htm")]
    Html,
    /// The plain text part
    #[value(alias = "txt")]
    Text,
    /// The whole mail, which a mail program can open
    Eml,
}

impl TemplatePreview {
    pub async fn run(self, terminal: Terminal) -> anyhow::Result<()> {
        if terminal.json && (self.output.is_some() || self.format.is_some()) {
            let problem =
                "it prints every part, and goes with neither --format nor --output; keep one";
            return Err(Error::invalid("--json", problem).into());
        }
        let message = self.render().await?;
        match &self.output {
            Some(path) => fs::write(path, self.content(message)?)
                .with_context(|| format!("cannot write {}", path.display())),
            None if terminal.json => {
                let Message { subject, text, html, .. } = message;
                terminal.say(&Summary::MailPreview { subject: &subject, text, html }, "")
            }
            None => Ok(print(&self.content(message)?)?),
        }
    }

    async fn render(&self) -> Result<Message> {
        let templates = Templates::from_dir(&self.templates)?;
        let values = self.values.as_deref().map(read_values).transpose()?;
        let mail = Mail::template(&self.template, &values)
            .locale(&self.locale)
            .from("sender@example.com")
            .to("recipient@example.com")
            .build()?;
        let letter = mail.letter();
        let request = RenderRequest::new(&self.template, letter.locale.as_deref(), &letter.context);
        let rendered = templates.render(request).await;
        let rendered = rendered.map_err(|error| Error::invalid("template", error.to_string()))?;
        Message::preview(letter, rendered)
    }

    fn content(&self, message: Message) -> Result<String> {
        let extension = self.output.as_deref().and_then(Path::extension);
        let by_extension =
            extension.and_then(|it| PreviewFormat::from_str(it.to_str()?, true).ok());
        let content = match self.format.or(by_extension) {
            Some(PreviewFormat::Eml) => {
                Some(String::from_utf8_lossy(&message.to_mime()).into_owned())
            }
            Some(PreviewFormat::Html) => message.html,
            Some(PreviewFormat::Text) => message.text,
            None => message.html.or(message.text),
        };
        content.ok_or_else(|| {
            Error::invalid("format", "the template has no such part; choose another, or eml")
        })
    }
}

fn read_values(path: &Path) -> Result<Map<String, Value>> {
    let invalid = |problem| Error::invalid("values file", format!("{}: {problem}", path.display()));
    let json = text::read_argument(path, MAX_VALUES_BYTES);
    let json = json.map_err(|error| invalid(error.to_string()))?;
    serde_json::from_str(&json).map_err(|error| {
        invalid(format!("{error}; write one JSON object, such as {{\"name\": \"Ada\"}}"))
    })
}

/// Writes the exact bytes to a pipe or a file. For a terminal, it replaces the control characters
/// that the terminal would act on.
fn print(content: &str) -> io::Result<()> {
    let mut stdout = io::stdout();
    let written = if stdout.is_terminal() {
        writeln!(stdout, "{}", String::from_iter(content.replace('\r', "").chars().map(printable)))
    } else {
        stdout.write_all(content.as_bytes()).and_then(|()| stdout.flush())
    };
    written.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )
}
