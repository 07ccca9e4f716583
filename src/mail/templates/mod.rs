//! Rendering a mail from templates.
//!
//! Every file is compiled twice: once to escape what it prints, and once not to. The part of the
//! mail chooses between the two, so a file's own extension has no say in whether it escapes.

mod check;
mod custom;
mod explain;
mod files;
mod printing;
mod renderer;
mod values;

use std::io;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::custom::TemplateCall;
use self::files::{Files, RawFile};
pub use self::renderer::{RenderError, RenderRequest, Rendered, Renderer};
use super::context;
use crate::{BoxError, Error, Result, limits};

/// Roughly how many instructions the rendering of one part may take. The limit is needed because
/// rendering is synchronous, so a timeout cannot stop it.
const FUEL: u64 = 2_000_000;

/// [MiniJinja](https://docs.rs/minijinja) templates.
///
/// The template `welcome` is the files `welcome.subject`, `welcome.txt` and `welcome.html`. A
/// locale's own are in a folder such as `de/`. Every value that lands in the HTML is escaped. A
/// value that is null prints as nothing, and one that was never given is an error.
#[derive(Clone)]
#[must_use]
pub struct Templates {
    files: Arc<Files>,
    plain: Arc<Environment<'static>>,
    html: Arc<Environment<'static>>,
}

impl Templates {
    /// Reads a folder with its subfolders. Later changes to them are not seen.
    ///
    /// Broken files are reported by [`check`](Self::check), which a worker calls when it starts.
    pub fn from_dir(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let problem = match files::read(directory).map(Self::new) {
            Ok(templates) if templates.files.parts().next().is_some() => return Ok(templates),
            Ok(_) => "it holds no .subject, .txt or .html file".into(),
            Err(error) => error.to_string(),
        };
        Err(Error::invalid("template folder", format!("{}: {problem}", directory.display())))
    }

    /// Takes files by name and content, such as `("de/welcome.html", include_str!(..))`, and
    /// refuses any with a syntax error.
    pub fn embedded<'f>(files: impl IntoIterator<Item = (&'f str, &'f str)>) -> Result<Self> {
        let sources = files.into_iter().map(|(name, text)| RawFile {
            name: name.into(),
            text: Ok(text.trim_start_matches('\u{feff}').into()),
        });
        let templates = Self::new(sources.collect());
        if let Some(problem) = templates.files.all().find_map(|file| file.problem.as_ref()) {
            return Err(Error::invalid("template", problem));
        }
        Ok(templates)
    }

    /// Adds a filter, for use as `{{ total | money }}` or `{{ total | money("EUR") }}`.
    ///
    /// What it returns is escaped like any other value. Its error fails the mail and is stored in
    /// clear, so keep values out of that.
    ///
    /// ```
    /// # use relaybus::mail::Templates;
    /// let templates = Templates::embedded([("receipt.txt", "{{ cents | money }}")])?
    ///     .filter("money", |cents: u64, _| Ok(format!("${}.{:02}", cents / 100, cents % 100)));
    /// # Ok::<_, relaybus::Error>(())
    /// ```
    pub fn filter<T: DeserializeOwned, R: Serialize>(
        mut self,
        name: &str,
        filter: impl Fn(T, &TemplateCall) -> Result<R, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let filter = Arc::new(filter);
        for environment in [&mut self.plain, &mut self.html] {
            custom::add_filter(Arc::make_mut(environment), name, filter.clone());
        }
        self
    }

    /// Adds a function, for use as `{{ link("orders", id) }}`. It is treated like a
    /// [`filter`](Self::filter).
    pub fn function<R: Serialize>(
        mut self,
        name: &str,
        function: impl Fn(&TemplateCall) -> Result<R, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let function = Arc::new(function);
        for environment in [&mut self.plain, &mut self.html] {
            custom::add_function(Arc::make_mut(environment), name, function.clone());
        }
        self
    }

    /// Fails if a template cannot be read or parsed, or if it names a file, a filter, a function or
    /// a test that does not exist, even in a branch that few mails take.
    pub fn check(&self) -> Result<()> {
        check::all(&self.files, &self.plain).map_err(|problem| Error::invalid("template", problem))
    }

    /// Renders a template with sample values in every locale, as a test would. This finds what
    /// [`check`](Self::check) cannot know, such as a misspelt variable.
    pub fn check_with(&self, template: &str, sample: &impl Serialize) -> Result<()> {
        let context = context::to_map(sample)?;
        let folders = self.files.folders();
        let locales = folders.into_iter().map(Some).chain([None]);
        let mut served: Vec<_> =
            locales.filter(|locale| self.files.body(template, *locale).is_some()).collect();
        if served.is_empty() {
            served.push(None);
        }
        for locale in served {
            self.render_parts(RenderRequest::new(template, locale, &context))
                .map_err(|error| Error::invalid("template", error.to_string()))?;
        }
        Ok(())
    }

    fn new(sources: Vec<RawFile>) -> Self {
        let mut plain = environment(AutoEscape::None);
        let mut html = environment(AutoEscape::Html);
        let files = Files::new(sources, |name, text| {
            let text = values::with_comparable_none(text);
            plain
                .add_template_owned(name.to_owned(), text.clone())
                .and_then(|()| html.add_template_owned(name.to_owned(), text.clone()))
                .map_err(|error| explain::syntax_error(&error, name, &text))
        });
        Self { files: Arc::new(files), plain: Arc::new(plain), html: Arc::new(html) }
    }

    fn render_parts(&self, request: RenderRequest<'_>) -> Result<Rendered, RenderError> {
        let RenderRequest { template, locale, context, .. } = request;
        let body = self.files.body(template, locale).ok_or_else(|| {
            let problem = format!(
                "there is neither {template}.txt nor {template}.html with content; add one"
            );
            RenderError::Missing(problem.into())
        })?;
        let values = values::from_map(context).map_err(|why| RenderError::Invalid(why.into()))?;
        let render = |file: Option<&files::TemplateFile>, environment| {
            file.map(|file| self.render_file(file, environment, locale, &values)).transpose()
        };
        let subject = render(self.files.subject(template, locale), &self.plain)?;
        let mut text = render(body.text, &self.plain)?;
        let mut html = render(body.html, &self.html)?;

        // Drop a blank part, because a mail client might show it in place of the other one.
        if text.is_some() {
            html.take_if(|html| html.trim().is_empty());
        }
        if html.is_some() {
            text.take_if(|text| text.trim().is_empty());
        }
        Ok(Rendered { subject, text, html })
    }

    fn render_file(
        &self,
        file: &files::TemplateFile,
        environment: &Environment<'static>,
        locale: Option<&str>,
        values: &minijinja::Value,
    ) -> Result<String, RenderError> {
        if let Some(problem) = &file.problem {
            return Err(RenderError::Missing(problem.clone().into()));
        }
        let environment = self.localized(environment, locale);
        let mut output = Capped(Vec::new());
        let rendered = environment.get_template(&file.name).and_then(|template| {
            template.render_captured_to(values.clone(), &mut output).map(drop)
        });
        rendered.map_err(|error| explain::render_error(&error, &file.name, &environment))?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }

    /// A copy in which includes, layouts and imports follow the locale. It shares the compiled files.
    fn localized(
        &self,
        environment: &Environment<'static>,
        locale: Option<&str>,
    ) -> Environment<'static> {
        let mut environment = environment.clone();
        custom::set_locale(&mut environment, locale);
        let files = self.files.clone();
        let locale = locale.map(str::to_owned);
        environment.set_path_join_callback(move |name, referrer| {
            match files.resolve(name, referrer, locale.as_deref()) {
                Some(file) => file.name.clone().into(),
                None => name.into(),
            }
        });
        environment
    }
}

#[async_trait]
impl Renderer for Templates {
    async fn render(&self, request: RenderRequest<'_>) -> Result<Rendered, RenderError> {
        self.render_parts(request)
    }

    fn check(&self) -> Result<()> {
        Templates::check(self)
    }
}

fn environment(escape: AutoEscape) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some(FUEL));
    environment.set_auto_escape_callback(move |_| escape.clone());
    printing::install(&mut environment);
    values::install(&mut environment);
    environment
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
