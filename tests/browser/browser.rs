//! Headless Chromium, driven through WebDriver.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fantoccini::actions::{InputSource, MOUSE_BUTTON_LEFT, MouseActions, PointerAction};
use fantoccini::elements::Element;
use fantoccini::wd::WebDriverCompatibleCommand;
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

const PATIENCE: Duration = Duration::from_secs(30);
const FLAGS: [&str; 9] = [
    "--headless",
    "--window-size=1280,900",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
];

pub struct Browser {
    pub client: Client,
    _driver: Child,
}

impl Browser {
    pub async fn start() -> Result<Self> {
        let mut command =
            Command::new(std::env::var_os("CHROMEDRIVER").unwrap_or("chromedriver".into()));
        let driver = command.arg("--port=0").stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let mut driver =
            driver.context("install Chromium and chromedriver, or set CHROMEDRIVER")?;
        let mut lines = BufReader::new(driver.stdout.as_mut().context("no output")?).lines();
        let port: u16 = loop {
            let line = lines.next_line().await?.context("chromedriver did not start")?;
            if let Some((_, port)) = line.split_once("successfully on port ") {
                break port.trim_end_matches('.').parse()?;
            }
        };
        let flags =
            Vec::from_iter(FLAGS.into_iter().chain(is_root().await.then_some("--no-sandbox")));
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities(FromIterator::from_iter([(
            "goog:chromeOptions".into(),
            json!({ "args": flags }),
        )]));
        Ok(Self {
            client: builder.connect(&format!("http://127.0.0.1:{port}")).await?,
            _driver: driver,
        })
    }

    /// Waits for an element that holds `text`, and gives all its text.
    pub async fn sees(&self, selector: &str, text: &str) -> Result<String> {
        self.with(selector, text, async |_, whole| Some(whole)).await
    }

    /// Waits until no action is under way and no dialog is open.
    pub async fn is_at_rest(&self) -> Result<()> {
        self.sees("body:not(.acting):not(:has(dialog))", "").await.map(drop)
    }

    pub async fn click(&self, selector: &str, text: &str) -> Result<Element> {
        let enabled = format!("{selector}:not(:disabled)");
        self.with(&enabled, text, async |it, _| it.click().await.ok().map(|()| it)).await
    }

    /// Clicks an element, and after `pause` whatever is then in the same place.
    pub async fn click_twice(&self, selector: &str, text: &str, pause: Duration) -> Result<()> {
        let element = self.with(selector, text, async |it, _| Some(it)).await?;
        let down = || PointerAction::Down { button: MOUSE_BUTTON_LEFT };
        let up = || PointerAction::Up { button: MOUSE_BUTTON_LEFT };
        let mouse = MouseActions::new("mouse".into())
            .then(PointerAction::MoveToElement { element, duration: None, x: 0.0, y: 0.0 })
            .then(down())
            .then(up())
            .pause(pause)
            .then(down())
            .then(up());
        Ok(self.client.perform_actions(mouse).await?)
    }

    pub async fn type_into(&self, selector: &str, text: &str) -> Result<()> {
        Ok(self.click(selector, "").await?.send_keys(text).await?)
    }

    pub async fn evaluate(&self, expression: &str) -> Result<Value> {
        Ok(self.client.execute(&format!("return {expression}"), Vec::new()).await?)
    }

    /// Waits until an expression is true.
    pub async fn finds(&self, expression: &str) -> Result<()> {
        let started = Instant::now();
        while self.evaluate(expression).await? != true {
            anyhow::ensure!(started.elapsed() < PATIENCE, "`{expression}` does not come true");
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Ok(())
    }

    /// Shows pages as a phone in dark mode would, or ends that.
    pub async fn be_a_phone(&self, is_phone: bool) -> Result<()> {
        let (width, scheme) = if is_phone { (390, "dark") } else { (0, "") };
        let screen =
            json!({ "width": width, "height": width * 3, "deviceScaleFactor": 0, "mobile": false });
        let media = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        for (name, params) in [("setDeviceMetricsOverride", screen), ("setEmulatedMedia", media)] {
            let command = json!({ "cmd": format!("Emulation.{name}"), "params": params });
            self.client.issue_cmd(DevTools(command)).await?;
        }
        Ok(())
    }

    /// Saves a picture of the page, if `RELAYBUS_SCREENSHOTS` names a folder for it.
    pub async fn screenshot(&self, name: &str) -> Result<()> {
        if let Some(folder) = std::env::var_os("RELAYBUS_SCREENSHOTS") {
            let file = Path::new(&folder).join(name).with_extension("png");
            std::fs::write(file, self.client.screenshot().await?)?;
        }
        Ok(())
    }

    /// The page is drawn anew now and then, so any step may have to be tried again.
    async fn with<T>(
        &self,
        selector: &str,
        text: &str,
        step: impl AsyncFn(Element, String) -> Option<T>,
    ) -> Result<T> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            for element in self.client.find_all(Locator::Css(selector)).await? {
                if let Ok(Some(whole)) = element.prop("textContent").await
                    && whole.contains(text)
                    && let Some(result) = step(element, whole).await
                {
                    return Ok(result);
                }
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        let page = self.client.find(Locator::Css("body")).await?.text().await?;
        bail!("no `{selector}` holds {text:?} on this page:\n{page}")
    }
}

#[derive(Debug)]
struct DevTools(Value);

impl WebDriverCompatibleCommand for DevTools {
    fn endpoint(
        &self,
        base: &url::Url,
        session: Option<&str>,
    ) -> Result<url::Url, url::ParseError> {
        base.join(&format!("session/{}/goog/cdp/execute", session.unwrap_or_default()))
    }

    fn method_and_body(&self, _: &url::Url) -> (axum::http::Method, Option<String>) {
        (axum::http::Method::POST, Some(self.0.to_string()))
    }
}

/// Chromium's sandbox does not start for root.
async fn is_root() -> bool {
    Command::new("id").arg("-u").output().await.is_ok_and(|it| it.stdout == b"0\n")
}
