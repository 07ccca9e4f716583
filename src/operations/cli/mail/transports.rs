//! The transports of `mail work`, by URL. No error repeats a URL, which may hold a password.

use clap::Args;
use url::Url;

use crate::mail::transport::{Failover, Transport};
use crate::mail::{Console, Smtp};
use crate::operations::cli::environment::variable;
use crate::{Error, Result};

const FORMS: &str = "write it like smtp://host:587, ses://eu-west-1, resend:// or console://";

#[derive(Args)]
pub(super) struct Transports {
    /// How mail leaves: smtp://host:587, smtps://host, ses://REGION, resend:// or console://. Each
    /// further one takes the mail that those before it cannot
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
            let problem = "there are several SMTP servers; put each one's login into its URL";
            return Err(Error::invalid("SMTP user", problem));
        }
        let missing = || Error::invalid("transport", format!("give --transport; {FORMS}"));
        let (first, others) = urls.split_first().ok_or_else(missing)?;
        let first = Failover::new(self.open_one(first)?);
        others.iter().try_fold(first, |all, url| Ok(all.or(self.open_one(url)?)))
    }

    fn open_one(&self, url: &str) -> Result<Box<dyn Transport>> {
        if self.transport.is_empty() || is_smtp(url) {
            let smtp = Smtp::from_url(url)?;
            return Ok(Box::new(match (&self.smtp_user, &self.smtp_password) {
                (Some(user), Some(password)) => smtp.login(user, password)?,
                _ => smtp,
            }));
        }
        let url = Url::parse(url).map_err(|_| Error::invalid("transport", FORMS))?;
        if !url.username().is_empty() || url.password().is_some() {
            let problem = "its credentials belong in the environment; see `relaybus --help`";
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
    use crate::mail::transport::{AwsCredentials, Ses};

    let region = url.host_str().filter(|host| !host.is_empty()).map(String::from);
    let region = region.or(variable("AWS_REGION")?).or(variable("AWS_DEFAULT_REGION")?);
    let mut ses = Ses::new(&region.unwrap_or_default(), AwsCredentials::from_env()?)?;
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
