//! The command that changes rate limits.

use std::str::FromStr;

use clap::Args;

use super::tables::stats::stats;
use super::terminal::Terminal;
use crate::operations::Admin;
use crate::operations::duration::HumanDuration;
use crate::{Rate, RateScope};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("rates").multiple(true).required(true))]
pub(super) struct LimitArgs {
    /// The subscriber
    #[arg(value_name = "ID")]
    subscriber: String,
    /// The most starts, such as 100/s or 5/10m. `none` lifts the limit, and `default` goes back to the code's
    #[arg(long, group = "rates")]
    rate: Option<RateChoice>,
    /// The same for each tenant
    #[arg(long, value_name = "RATE", group = "rates", conflicts_with = "tenant")]
    tenant_rate: Option<RateChoice>,
    /// Set --rate for this tenant alone
    #[arg(long, requires = "rate")]
    tenant: Option<String>,
}

/// A rate limit from the command line. `None` stands for `default`.
#[derive(Clone, Copy)]
struct RateChoice(Option<Rate>);

impl FromStr for RateChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().as_str() {
            "default" => Ok(Self(None)),
            text => parse_rate(text).map(|rate| Self(Some(rate))),
        }
    }
}

/// Such as `100/s`, `5 per minute`, `3/10s` or `none`.
pub(super) fn parse_rate(text: &str) -> Result<Rate, String> {
    let text = text.trim().to_lowercase();
    if text == "none" {
        return Ok(Rate::UNLIMITED);
    }
    let parsed = text.split_once('/').or(text.split_once("per")).and_then(|(starts, period)| {
        let period = period.trim();
        let HumanDuration(period) = period.parse().or(format!("1{period}").parse()).ok()?;
        Some(Rate::new(starts.trim().parse().ok()?, period))
    });
    let rate = parsed.ok_or("write a whole number and a period, such as 100/s, 5/min or 3/10s")?;
    rate.check().map(|()| rate).map_err(|error| error.to_string())
}

impl LimitArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let scope = self.tenant.map_or(RateScope::Subscriber, RateScope::Tenant);
        for (scope, choice) in [(scope, self.rate), (RateScope::EachTenant, self.tenant_rate)] {
            if let Some(RateChoice(rate)) = choice {
                operator.set_rate_limit(&self.subscriber, scope, rate).await?;
            }
        }
        terminal.show(&admin.stats(Some(self.subscriber)).await?, stats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_read_as_people_write_it() {
        for (text, expected) in [
            ("100/s", "100/s"),
            (" 100 / SEC ", "100/s"),
            ("5 per minute", "5/m"),
            ("5/60s", "5/m"),
            ("3/10s", "3/10s"),
            ("3/0.5s", "3/500ms"),
            ("1000/day", "1000/24h"),
            ("None", "none"),
        ] {
            assert_eq!(parse_rate(text).unwrap().to_string(), expected);
            assert_eq!(parse_rate(expected), parse_rate(text));
        }
        for text in ["100", "0/s", "1.5/s", "-1/s", "5/0s", "5/week", "5/", "5/10"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }
}
