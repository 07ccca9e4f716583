//! The transports of `mail work`, by URL. No error repeats a URL, which may hold a password.

use std::collections::BTreeMap;
use std::env;

use clap::Args;
use url::Url;

use crate::mail::transport::{Failover, Transport};
use crate::mail::{Console, Smtp};
use crate::operations::cli::environment::variable;
use crate::{Error, Result};

const FORMS: &str = "write it like smtp://host:587, ses://eu-west-1, resend:// or console://";

/// A user and a password.
type Login = (String, String);

#[derive(Args)]
pub(super) struct Transports {
    /// How mail leaves: smtp://host:587, smtps://host, ses://REGION, resend:// or console://. Each
    /// further one takes the mail that those before it cannot. The first one's SMTP login may be in
    /// SMTP_USER_1 and SMTP_PASSWORD_1, and so on
    #[arg(long, value_name = "URL", conflicts_with = "smtp")]
    transport: Vec<String>,
    /// The SMTP server, such as smtp://user:password@host:587 [env: SMTP_URL]
    #[arg(long, value_name = "URL")]
    smtp: Option<String>,
    /// The user to log in as, apart from the URL. Its password is in SMTP_PASSWORD
    #[arg(
        long,
        value_name = "USER",
        env = "SMTP_USER",
        hide_env_values = true,
        requires = "smtp_password"
    )]
    smtp_user: Option<String>,
    /// The password as it is, with no percent-encoding. Prefer the variable, since others can see a flag
    #[arg(
        long,
        value_name = "PASSWORD",
        env = "SMTP_PASSWORD",
        hide_env_values = true,
        requires = "smtp_user"
    )]
    smtp_password: Option<String>,
}

impl Transports {
    pub fn open(&self) -> Result<Failover> {
        let mut urls = self.transport.clone();
        if urls.is_empty() {
            urls.extend(self.smtp.clone().or(variable("SMTP_URL")?));
        }
        // One server's password must not be shown to another.
        if self.smtp_user.is_some() && urls.iter().filter(|url| is_smtp(url)).count() > 1 {
            let problem = "there are several SMTP servers; use SMTP_USER_1 and SMTP_PASSWORD_1 for the first \
                 --transport, and so on";
            return Err(Error::invalid("SMTP user", problem));
        }
        let mut logins = numbered_logins()?;
        let is_smtp_at = |place: usize| {
            place.checked_sub(1).and_then(|at| urls.get(at)).is_some_and(|url| is_smtp(url))
        };
        if let Some(place) = logins.keys().find(|place| !is_smtp_at(**place)) {
            let problem = format!(
                "SMTP_USER_{place} is set, and transport number {place} is no SMTP server; count \
                 every --transport, from 1"
            );
            return Err(Error::invalid("SMTP login", problem));
        }
        let sole_login = self.smtp_user.clone().zip(self.smtp_password.clone());
        if sole_login.is_some() && !logins.is_empty() {
            let problem = "there is one with a number and one without; keep one of them";
            return Err(Error::invalid("SMTP login", problem));
        }
        // The variables may be meant for another program, so this is no error.
        if sole_login.is_some() && !urls.iter().any(|url| is_smtp(url)) {
            tracing::warn!("the SMTP login is not used, since no transport is an SMTP server");
        }
        let mut transports = (1..).zip(&urls).map(|(place, url)| {
            self.open_one(url, logins.remove(&place).or_else(|| sole_login.clone()))
        });
        let missing = || Error::invalid("transport", format!("give --transport; {FORMS}"));
        let first = Failover::new(transports.next().ok_or_else(missing)??);
        transports.try_fold(first, |all, next| Ok(all.or(next?)))
    }

    fn open_one(&self, url: &str, login: Option<Login>) -> Result<Box<dyn Transport>> {
        if self.transport.is_empty() || is_smtp(url) {
            let smtp = Smtp::from_url(url)?;
            return Ok(Box::new(match login {
                Some((user, password)) => smtp.login(&user, &password)?,
                None => smtp,
            }));
        }
        let url = Url::parse(url).map_err(|_| Error::invalid("transport", FORMS))?;
        if !url.username().is_empty() || url.password().is_some() {
            let problem = "its credentials belong in the environment; see `relaybus mail --help`";
            return Err(Error::invalid("transport", problem));
        }
        match url.scheme() {
            "console" => Ok(Box::new(Console::new())),
            #[cfg(feature = "resend")]
            "resend" => resend(&url),
            #[cfg(feature = "ses")]
            "ses" => ses(&url),
            name if ["resend", "ses"].contains(&name) => {
                let problem = format!("this command was built without the feature `{name}`");
                Err(Error::invalid("transport", problem))
            }
            _ => Err(Error::invalid("transport", FORMS)),
        }
    }
}

/// The logins in `SMTP_USER_n` and `SMTP_PASSWORD_n`, by their number.
fn numbered_logins() -> Result<BTreeMap<usize, Login>> {
    let number_in = |name: &str| {
        let number = name.strip_prefix("SMTP_USER_").or(name.strip_prefix("SMTP_PASSWORD_"))?;
        number.parse::<usize>().ok()
    };
    let set = env::vars_os().filter(|(_, value)| !value.is_empty());
    let login = |number| {
        // A password may begin or end with a space, so neither is trimmed.
        let part = |name| env::var(format!("{name}_{number}")).ok().filter(|it| !it.is_empty());
        let problem = format!("set both SMTP_USER_{number} and SMTP_PASSWORD_{number}, in UTF-8");
        let login = part("SMTP_USER").zip(part("SMTP_PASSWORD"));
        Ok((number, login.ok_or_else(|| Error::invalid("SMTP login", problem))?))
    };
    set.filter_map(|(name, _)| number_in(name.to_str()?)).map(login).collect()
}

fn is_smtp(url: &str) -> bool {
    url.trim().to_ascii_lowercase().starts_with("smtp")
}

#[cfg(feature = "resend")]
fn resend(url: &Url) -> Result<Box<dyn Transport>> {
    let missing = || Error::invalid("RESEND_API_KEY", "it is not set, and Resend needs it");
    let key = variable("RESEND_API_KEY")?.ok_or_else(missing)?;
    let mut resend = crate::mail::transport::Resend::new(&key)?;
    for (name, value) in url.query_pairs() {
        resend = match &*name.to_ascii_lowercase() {
            "endpoint" => resend.base_url(&value)?,
            _ => return Err(Error::invalid("transport", "resend:// takes only `endpoint`")),
        };
    }
    Ok(Box::new(resend))
}

#[cfg(feature = "ses")]
fn ses(url: &Url) -> Result<Box<dyn Transport>> {
    use crate::mail::transport::Ses;

    let region = url.host_str().filter(|host| !host.is_empty()).map(String::from);
    let region = region.or(variable("AWS_REGION")?).or(variable("AWS_DEFAULT_REGION")?);
    let mut ses = Ses::with_default_credentials(&region.unwrap_or_default())?;
    for (name, value) in url.query_pairs() {
        ses = match &*name.to_ascii_lowercase().replace('_', "-") {
            "endpoint" => ses.base_url(&value)?,
            "configuration-set" => ses.configuration_set(&value)?,
            _ => {
                let problem = "ses:// takes only `endpoint` and `configuration-set`";
                return Err(Error::invalid("transport", problem));
            }
        };
    }
    Ok(Box::new(ses))
}
