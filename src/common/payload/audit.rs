//! Checks which of the [rewritten](super::readings) strings the target type really reads as a date,
//! a decimal or bytes.
//!
//! It is not enough that the payload decodes. A struct of optional fields accepts `{"$date": …}`
//! and ignores it, and a map accepts it as an entry. But such types also accept the object with its
//! keys renamed, and a date does not. So each rewritten value is swapped for a decoy with renamed
//! keys, and the rewrite is kept only if the payload fails to decode with the decoy.
//!
//! That costs one decoding for each string. To keep the decodings cheap, they run on a *sample* of
//! the payload, in which each list or map that may be empty holds only one entry at a time.

use serde_json::Value;

/// The most rewritten strings that one sample may hold. It limits the strings that cannot be tested
/// one entry at a time, because their list or map must not be empty.
const MAX_TEXTS_IN_SAMPLE: usize = 1024;

/// A value of the payload.
struct Part<'v> {
    /// Where it lies in the sample, as a JSON pointer.
    at: String,
    read: &'v mut Value,
    original: &'v Value,
}

struct RewriteCheck<'d> {
    /// The reduced payload. It always decodes, because `put` undoes any change that breaks it.
    sample: Value,
    decodes: &'d dyn Fn(&Value) -> bool,
}

/// Restores the original string wherever the target type does not need the rewritten form. `read`
/// must decode.
pub(super) fn take_back_unasked(
    read: &mut Value,
    original: &Value,
    decodes: &dyn Fn(&Value) -> bool,
) -> Option<()> {
    RewriteCheck { sample: read.clone(), decodes }.check(Part { at: String::new(), read, original })
}

impl RewriteCheck<'_> {
    fn check(&mut self, whole: Part) -> Option<()> {
        let (mut texts, mut collections) = (Vec::new(), Vec::new());
        let mut parts = vec![whole];
        while let Some(part) = parts.pop() {
            match part.original {
                original if original == part.read => {}
                Value::String(_) => texts.push(part),
                original if self.put(&part.at, holding(original, None))? => collections.push(part),
                _ => parts.extend(part.entries().into_iter().map(|(_, entry)| entry)),
            }
        }
        if texts.len() > MAX_TEXTS_IN_SAMPLE {
            return None;
        }
        for Part { at, read, original } in texts {
            let decoy = read.as_object()?.iter().map(|(name, it)| (format!("?{name}"), it.clone()));
            if self.put(&at, decoy.collect())? {
                *read = original.clone();
            }
        }
        collections.into_iter().try_for_each(|it| self.check_one_by_one(it))
    }

    fn check_one_by_one(&mut self, collection: Part) -> Option<()> {
        let (at, kind) = (collection.at.clone(), collection.original);
        for (name, mut entry) in collection.entries() {
            if entry.read == entry.original {
                continue;
            }
            if kind.is_array() {
                entry.at = format!("{at}/0");
            }
            if self.put(&at, holding(kind, Some((name, entry.read.clone()))))? {
                self.check(entry)?;
            } else {
                *entry.read = entry.original.clone();
            }
        }
        self.put(&at, holding(kind, None)).map(drop)
    }

    /// Replaces the value at `at` in the sample, and undoes the change if the sample then fails to
    /// decode. Returns whether the change was kept.
    fn put(&mut self, at: &str, value: Value) -> Option<bool> {
        let before = std::mem::replace(self.sample.pointer_mut(at)?, value);
        let decodes = (self.decodes)(&self.sample);
        if !decodes {
            *self.sample.pointer_mut(at)? = before;
        }
        Some(decodes)
    }
}

impl<'v> Part<'v> {
    /// The entries of a list or a map, each with its position or its name.
    fn entries(self) -> Vec<(String, Part<'v>)> {
        let Self { at, read, original } = self;
        let entry = |name: String, read, original| {
            let at = format!("{at}/{}", name.replace('~', "~0").replace('/', "~1"));
            (name, Part { at, read, original })
        };
        match read {
            Value::Array(items) => {
                let items = items.iter_mut().enumerate();
                items.map(|(n, it)| entry(n.to_string(), it, &original[n])).collect()
            }
            Value::Object(fields) => fields
                .iter_mut()
                .map(|(name, it)| entry(name.clone(), it, &original[name]))
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// A list if `kind` is a list, and otherwise a map, with at most one entry.
fn holding(kind: &Value, entry: Option<(String, Value)>) -> Value {
    match kind {
        Value::Array(_) => Value::from_iter(entry.map(|(_, value)| value)),
        _ => Value::from_iter(entry),
    }
}
