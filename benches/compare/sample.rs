//! What one run of a measure yields.

pub struct Sample {
    /// Items a second, unless the measure says otherwise.
    pub value: f64,
    pub notes: Vec<(&'static str, f64)>,
}

impl Sample {
    pub fn new(value: f64) -> Self {
        Self { value, notes: Vec::new() }
    }

    pub fn note(mut self, name: &'static str, value: f64) -> Self {
        self.notes.push((name, value));
        self
    }
}

/// The value that `percent` of the values lie below. Of no values it is not a number.
pub fn percentile(values: &[u64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_unstable();
    let place = (sorted.len() * percent / 100).min(sorted.len().saturating_sub(1));
    sorted.get(place).map_or(f64::NAN, |value| *value as f64)
}

/// The same of microseconds, in milliseconds.
pub fn percentile_ms(micros: &[u64], percent: usize) -> f64 {
    percentile(micros, percent) / 1000.0
}
