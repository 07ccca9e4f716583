//! Filters and functions of the user's own.

use std::any::type_name;
use std::sync::Arc;

use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::explain::because;
use super::values;
use crate::BoxError;
use crate::common::failure;

/// The global that holds the mail's locale. No template can spell this name.
const LOCALE: &str = "the locale";

/// One call of a [filter](super::Templates::filter) or a [function](super::Templates::function).
pub struct TemplateCall {
    arguments: Vec<Json>,
    locale: Option<String>,
}

impl TemplateCall {
    /// The argument at this position in the parentheses, from 0. Ask for an `Option` if it may be
    /// left out. Named arguments come last, as one map.
    pub fn argument<T: DeserializeOwned>(&self, position: usize) -> Result<T, BoxError> {
        let argument = self.arguments.get(position).unwrap_or(&Json::Null);
        decode(argument, &format!("argument {}", position + 1))
    }

    /// The mail's locale.
    pub fn locale(&self) -> Option<&str> {
        self.locale.as_deref()
    }

    fn new(state: &State, arguments: Rest<ValueOrKwargs>) -> Result<Self, Error> {
        let arguments: Result<_, _> =
            arguments.into_values().iter().map(|value| to_json(state, value)).collect();
        let locale = state.env().globals().find(|(name, _)| *name == LOCALE);
        Ok(Self { arguments: arguments?, locale: locale.map(|(_, locale)| locale.to_string()) })
    }
}

pub(super) fn set_locale(environment: &mut Environment<'static>, locale: Option<&str>) {
    if let Some(locale) = locale {
        environment.add_global(LOCALE, locale);
    }
}

pub(super) fn add_filter<T: DeserializeOwned, R: Serialize>(
    environment: &mut Environment<'static>,
    name: &str,
    filter: Arc<impl Fn(T, &TemplateCall) -> Result<R, BoxError> + Send + Sync + 'static>,
) {
    environment.add_filter(
        name.to_owned(),
        move |state: &State, input: &Value, rest: Rest<ValueOrKwargs>| {
            let call = TemplateCall::new(state, rest)?;
            let input = decode(&to_json(state, input)?, "its input");
            to_value(input.and_then(|input| filter(input, &call)))
        },
    );
}

pub(super) fn add_function<R: Serialize>(
    environment: &mut Environment<'static>,
    name: &str,
    function: Arc<impl Fn(&TemplateCall) -> Result<R, BoxError> + Send + Sync + 'static>,
) {
    environment.add_function(
        name.to_owned(),
        move |state: &State, arguments: Rest<ValueOrKwargs>| {
            to_value(function(&TemplateCall::new(state, arguments)?))
        },
    );
}

fn to_json(state: &State, value: &Value) -> Result<Json, Error> {
    values::require_given(state, value)?;
    serde_json::to_value(value).map_err(|_| because("an argument has no form in JSON"))
}

/// Serde's own error would quote the value.
fn decode<T: DeserializeOwned>(json: &Json, what: &str) -> Result<T, BoxError> {
    T::deserialize(json).map_err(|_| format!("{what} must be of type {}", type_name::<T>()).into())
}

fn to_value(result: Result<impl Serialize, BoxError>) -> Result<Value, Error> {
    let result = result.map_err(|error| because(failure::describe(&*error)))?;
    let json =
        serde_json::to_value(result).map_err(|_| because("its result has no form in JSON"))?;
    values::from_json(&json).map_err(because)
}

opaque_debug!(TemplateCall);
