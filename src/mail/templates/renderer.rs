//! What a worker asks of any template engine.

use async_trait::async_trait;
use serde_json::{Map, Value};

use crate::{BoxError, Result};

/// Turns a template's name and values into a mail's content.
#[async_trait]
pub trait Renderer: Send + Sync + 'static {
    /// The same request should give the same result on every attempt.
    async fn render(&self, request: RenderRequest<'_>) -> Result<Rendered, RenderError>;

    /// Fails if the templates are known to be broken. A worker then refuses to start.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// What to render.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RenderRequest<'a> {
    /// The template's name.
    pub template: &'a str,
    /// The mail's locale.
    pub locale: Option<&'a str>,
    /// The mail's tenant, for a renderer that has templates or a brand for each.
    pub tenant: Option<&'a str>,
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
        Self { template, locale, tenant: None, context }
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
    /// The template cannot be rendered with these values. The mail fails.
    #[error("{0}")]
    Invalid(BoxError),
    /// This worker lacks the template, or something that it needs. The mail waits for a worker that
    /// has it, and spends no attempt.
    #[error("{0}")]
    Missing(BoxError),
    /// The templates are out of reach for now. The mail is tried again.
    #[error("{0}")]
    Unavailable(BoxError),
}
