//! An attachment in a job file. No error quotes its content.

use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::fields::Scalar;
use crate::mail::Attachment;
use crate::mail::letter::UNKNOWN_TYPE;

/// The shortest lines that tools break base64 into: Ruby's have 60 characters, and those of other
/// tools 64 or 76.
const SHORTEST_LINE: usize = 60;
const NO_BASE64: &str =
    "its `content` is no base64; if it is plain text, add \"encoding\": \"utf8\"";

/// An attachment's fields, under the names that Nodemailer and providers' client libraries use.
#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "an object with `filename` and `content`"
)]
pub(super) struct AttachmentField {
    #[serde(default)]
    filename: Scalar,
    #[serde(default, alias = "type")]
    content_type: Scalar,
    #[serde(default, alias = "cid")]
    content_id: Scalar,
    content: Option<Value>,
    #[serde(default)]
    encoding: Scalar,
    #[serde(default, rename = "ref")]
    reference: Scalar,
    /// Not supported. The field is parsed only so that the error can say what to use instead.
    #[serde(default, alias = "href")]
    path: Scalar,
}

impl AttachmentField {
    pub fn into_attachment(self) -> Result<Attachment, &'static str> {
        if self.path.0.is_some() {
            return Err(
                "a worker reads no `path` or `href`; give the file's bytes as `content`, or a `ref`",
            );
        }
        let filename = self.filename.0.ok_or("give it a `filename`")?;
        let may_be_text = may_be_text(&filename, self.content_type.0.as_deref());
        let content_type = self.content_type.0.unwrap_or_else(|| UNKNOWN_TYPE.into());
        let attachment = match (self.content, self.reference.0) {
            (Some(content), None) => {
                let bytes = match (content, self.encoding.0) {
                    (Value::String(text), Some(encoding)) => decode(text, &encoding)?,
                    (Value::String(text), None) => decode_unlabelled(text, may_be_text)?,
                    (other, _) => bytes_of(&other).ok_or(
                        "its `content` must be a Buffer, a Uint8Array or text; JSON keeps nothing of \
                         a stream, a Blob or an ArrayBuffer",
                    )?,
                };
                Attachment::bytes(filename, content_type, bytes)
            }
            (None, Some(reference)) => Attachment::reference(filename, content_type, reference),
            _ => return Err("give it either `content` or `ref`"),
        };
        Ok(match self.content_id.0 {
            Some(id) => attachment.inline(id),
            None => attachment,
        })
    }
}

/// Whether the file's type is a kind of text, or nothing tells its type.
fn may_be_text(filename: &str, declared: Option<&str>) -> bool {
    let guessed = mime_guess::from_path(filename).first_raw();
    let Some(media_type) = declared.filter(|it| *it != UNKNOWN_TYPE).or(guessed).or(declared)
    else {
        return true;
    };
    let media_type = media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    ["text/", "message/"].iter().any(|start| media_type.starts_with(start))
        || ["json", "xml", "yaml", "/ics", "/sql"].iter().any(|end| media_type.ends_with(end))
}

/// Decodes text whose `encoding` has one of the names that Node's `Buffer` uses.
fn decode(text: String, encoding: &str) -> Result<Vec<u8>, &'static str> {
    match encoding.trim().to_ascii_lowercase().as_str() {
        "utf8" | "utf-8" => Ok(text.into()),
        "base64" | "base64url" => {
            let any_padding = GeneralPurposeConfig::new()
                .with_decode_padding_mode(DecodePaddingMode::Indifferent);
            let standard = without_spaces(&text).replace('-', "+").replace('_', "/");
            GeneralPurpose::new(&STANDARD, any_padding).decode(standard).map_err(|_| NO_BASE64)
        }
        "hex" => hex::decode(without_spaces(&text)).map_err(|_| "its `content` is no hex"),
        "latin1" | "binary" | "ascii" => {
            let bytes: Result<_, _> = text.chars().map(u8::try_from).collect();
            bytes.map_err(|_| "its `content` has a character that its `encoding` lacks; use utf8")
        }
        _ => Err("its `encoding` must be base64, utf8, hex or latin1"),
    }
}

/// Decodes `content` that has no `encoding`. Some libraries read such text as base64, and others as
/// the file's own content. If it could be either, it is refused.
fn decode_unlabelled(text: String, may_be_text: bool) -> Result<Vec<u8>, &'static str> {
    if let Some((_, encoded)) = text.strip_prefix("data:").and_then(|it| it.split_once(";base64,"))
    {
        return decode(encoded.into(), "base64");
    }
    let is_readable = |bytes: &[u8]| {
        str::from_utf8(bytes)
            .is_ok_and(|it| !it.contains(|c: char| c.is_control() && !c.is_whitespace()))
    };
    let is_of_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=-_\r\n".contains(c);
    // Tools break base64 into long lines, so a short piece before the last one means that this is
    // plain text.
    let has_words = text.split_ascii_whitespace().rev().skip(1).any(|it| it.len() < SHORTEST_LINE);
    match BASE64_STANDARD.decode(without_spaces(&text)).ok().filter(|_| !has_words) {
        Some(bytes) if !may_be_text || is_readable(&bytes) => Ok(bytes),
        _ if !may_be_text => Err(NO_BASE64),
        _ if text.trim().chars().all(is_of_base64) => Err(
            "its `content` could be base64 or plain text; add \"encoding\": \"base64\" or \"utf8\"",
        ),
        _ => Ok(text.into()),
    }
}

fn without_spaces(text: &str) -> String {
    text.replace(|c: char| c.is_ascii_whitespace(), "")
}

/// What `JSON.stringify` makes of a `Buffer`, a `Uint8Array` or a list of bytes.
fn bytes_of(content: &Value) -> Option<Vec<u8>> {
    let byte = |value: &Value| u8::try_from(value.as_u64()?).ok();
    let by_place =
        |map: &Map<_, _>| (0..map.len()).map(|at| byte(map.get(&at.to_string())?)).collect();
    match content {
        Value::Array(bytes) => bytes.iter().map(byte).collect(),
        Value::Object(_) if content["type"] == "Buffer" => bytes_of(&content["data"]),
        Value::Object(map) if !map.is_empty() => by_place(map),
        _ => None,
    }
}
