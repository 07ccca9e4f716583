//! Rendering a mail from templates.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use async_trait::async_trait;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde_json::{Map, Value};

use super::text;
use crate::{BoxError, Error, Result, limits};

const MAX_FILE_BYTES: usize = 4 * 1024 * 1024;
/// About how many instructions one part may take. A template cannot be stopped by a timeout.
const FUEL: u64 = 2_000_000;
const EXTENSIONS: [&str; 3] = ["subject", "txt", "html"];

/// Turns a template's name and values into a mail's content.
#[async_trait]
pub trait Renderer: Send + Sync + 'static {
    /// The same request should give the same result on every attempt.
    async fn render(&self, request: RenderRequest<'_>) -> Result<Rendered, RenderError>;
}

/// What to render.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RenderRequest<'a> {
    /// The template's name.
    pub template: &'a str,
    /// The mail's locale.
    pub locale: Option<&'a str>,
    /// The template's values.
    pub context: &'a Map<String, Value>,
}

impl<'a> RenderRequest<'a> {
    /// A request of your own, as for a preview or a test.
    pub fn new(
        template: &'a str,
        locale: Option<&'a str>,
        context: &'a Map<String, Value>,
    ) -> Self {
        Self { template, locale, context }
    }
}

opaque_debug!(RenderRequest<'a>);

/// The content of a mail. It needs text, HTML or both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rendered {
    /// The subject, unless the mail must bring its own.
    pub subject: Option<String>,
    /// The plain text.
    pub text: Option<String>,
    /// The HTML.
    pub html: Option<String>,
}

impl Rendered {
    /// Sets the subject.
    #[must_use]
    pub fn subject(self, subject: impl Into<String>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    /// Sets the plain text.
    #[must_use]
    pub fn text(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// Sets the HTML.
    #[must_use]
    pub fn html(self, html: impl Into<String>) -> Self {
        Self { html: Some(html.into()), ..self }
    }
}

/// Why a mail was not rendered. The text is stored in clear, so keep values out of it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RenderError {
    /// The template is missing or broken. The mail fails.
    #[error("{0}")]
    Invalid(BoxError),
    /// The templates are out of reach for now. The mail is tried again.
    #[error("{0}")]
    Unavailable(BoxError),
}

/// [MiniJinja](https://docs.rs/minijinja) templates.
///
/// The template `welcome` is the files `welcome.subject`, `welcome.txt` and `welcome.html`. A
/// locale's own are in a folder such as `de/`. Values are escaped in `.html` files only, and an
/// undefined value is an error.
#[derive(Clone)]
pub struct Templates {
    environment: Arc<Environment<'static>>,
    /// By their names with the locale in its plain form: the name as given, or what is wrong.
    files: BTreeMap<String, Result<String, String>>,
}

impl Templates {
    /// Reads a folder, and its subfolders one level down. Later changes to them are not seen.
    ///
    /// A file that is broken fails only the mails that use it. Call [`check`](Self::check) to
    /// refuse it at once.
    pub fn from_dir(directory: impl AsRef<Path>) -> Result<Self> {
        let (directory, mut files) = (directory.as_ref(), Vec::new());
        let problem = match read_directory(directory, "", &mut files) {
            Ok(()) if !files.is_empty() => return Ok(Self::new(files)),
            Ok(()) => "it holds no .subject, .txt or .html file".into(),
            Err(error) => error.to_string(),
        };
        Err(Error::invalid("template folder", format!("{}: {problem}", directory.display())))
    }

    /// Takes files by name and content, such as `("de/welcome.html", include_str!(..))`, and
    /// refuses any that is broken.
    pub fn embedded<'f>(files: impl IntoIterator<Item = (&'f str, &'f str)>) -> Result<Self> {
        let templates = Self::new(
            files.into_iter().map(|(name, text)| (name.into(), Ok(text.into()))).collect(),
        );
        templates.check().map(|()| templates)
    }

    /// Fails if any file could not be read or parsed.
    pub fn check(&self) -> Result<()> {
        let problem = self.files.values().find_map(|file| file.as_ref().err());
        problem.map_or(Ok(()), |problem| Err(Error::invalid("template", problem)))
    }

    fn new(sources: Vec<(String, io::Result<String>)>) -> Self {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_fuel(Some(FUEL));
        environment.set_auto_escape_callback(|name| {
            if name.ends_with(".html") { AutoEscape::Html } else { AutoEscape::None }
        });
        let mut files = BTreeMap::new();
        for (name, source) in sources {
            let added = source.map_err(|error| format!("{name}: {error}")).and_then(|source| {
                let added = environment.add_template_owned(name.clone(), source);
                // No values are involved yet, so the detail is safe to show.
                added.map_err(|error| {
                    format!("{}: {}", place(&error, &name), error.detail().unwrap_or_default())
                })
            });
            let key = match name.split_once('/') {
                Some((locale, file)) => format!("{}/{file}", plain(locale)),
                None => name.clone(),
            };
            files.insert(key, added.map(|()| name));
        }
        Self { environment: Arc::new(environment), files }
    }

    fn render_file(
        &self,
        key: &str,
        context: &minijinja::Value,
    ) -> Result<Option<String>, RenderError> {
        let Some(file) = self.files.get(key) else { return Ok(None) };
        let name = file.clone().map_err(|problem| RenderError::Invalid(problem.into()))?;
        let mut output = Capped(Vec::new());
        let template = self.environment.get_template(&name);
        match template.and_then(|template| {
            template.render_captured_to(context.clone(), &mut output).map(drop)
        }) {
            Ok(()) => Ok(Some(String::from_utf8_lossy(&output.0).into_owned())),
            Err(error) => Err(RenderError::Invalid(self.explain(&error, &name).into())),
        }
    }

    /// Quotes the template, and not the error's detail, which may quote a value.
    fn explain(&self, error: &minijinja::Error, name: &str) -> String {
        let template = self.environment.get_template(error.name().unwrap_or(name)).ok();
        let quote = template
            .as_ref()
            .zip(error.range())
            .and_then(|(template, range)| template.source().get(range));
        place(error, name) + &quote.map(|quote| format!(" in `{quote:.80}`")).unwrap_or_default()
    }
}

#[async_trait]
impl Renderer for Templates {
    async fn render(&self, request: RenderRequest<'_>) -> Result<Rendered, RenderError> {
        let RenderRequest { template, locale, context } = request;
        // `de-ch/welcome`, `de/welcome`, `welcome`.
        let locale = locale.map(plain);
        let locales =
            std::iter::successors(locale.as_deref(), |locale| Some(locale.rsplit_once('-')?.0));
        let stems: Vec<_> =
            locales.map(|locale| format!("{locale}/{template}")).chain([template.into()]).collect();
        let find = |extensions: &[&str]| {
            stems.iter().find(|stem| {
                extensions.iter().any(|ext| self.files.contains_key(&format!("{stem}.{ext}")))
            })
        };
        // Both bodies come from one folder, so that they are in one language.
        let body = find(&["txt", "html"]).ok_or_else(|| {
            let problem = format!("there is neither {template}.txt nor {template}.html; add one");
            RenderError::Invalid(problem.into())
        })?;
        let subject = find(&["subject"]).unwrap_or(body);
        let context = minijinja::Value::from(Serde(context));
        Ok(Rendered {
            subject: self.render_file(&format!("{subject}.subject"), &context)?,
            text: self.render_file(&format!("{body}.txt"), &context)?,
            html: self.render_file(&format!("{body}.html"), &context)?,
        })
    }
}

fn plain(locale: &str) -> String {
    locale.to_ascii_lowercase().replace('_', "-")
}

fn place(error: &minijinja::Error, name: &str) -> String {
    format!(
        "{}, line {}: {}",
        error.name().unwrap_or(name),
        error.line().unwrap_or(1),
        error.kind()
    )
}

fn read_directory(
    directory: &Path,
    prefix: &str,
    files: &mut Vec<(String, io::Result<String>)>,
) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let Some(name) =
            path.file_name().and_then(|name| name.to_str()).filter(|name| !name.starts_with('.'))
        else {
            continue;
        };
        if path.is_dir() && prefix.is_empty() {
            read_directory(&path, &format!("{name}/"), files)?;
        } else if path.is_file()
            && path.extension().is_some_and(|ext| EXTENSIONS.iter().any(|known| ext == *known))
        {
            files.push((format!("{prefix}{name}"), text::read_file(&path, MAX_FILE_BYTES)));
        }
    }
    Ok(())
}

/// Output that refuses to outgrow a mail.
struct Capped(Vec<u8>);

impl io::Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > limits::MAIL_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

opaque_debug!(Templates);
