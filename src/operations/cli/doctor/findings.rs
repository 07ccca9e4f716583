//! What `relaybus doctor` has found.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub check: &'static str,
    pub status: Severity,
    pub finding: String,
}

#[derive(Default, Serialize)]
pub(super) struct Findings {
    pub checks: Vec<Finding>,
}

impl Findings {
    pub fn add(&mut self, check: &'static str, status: Severity, text: impl Into<String>) {
        self.checks.push(Finding { check, status, finding: text.into() });
    }

    pub fn problems(&self) -> usize {
        self.checks.iter().filter(|it| it.status == Severity::Problem).count()
    }
}
