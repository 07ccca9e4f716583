//! `relaybus dashboard` as a process.

use std::process::Stdio;

use relaybus::*;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

use super::site::{Site, failing};
use crate::mail::hello;
use crate::support::*;

struct Server {
    _child: Child,
    url: String,
    token: String,
}

impl Server {
    async fn start(site: &Site) -> anyhow::Result<Self> {
        let mut child =
            site.command("dashboard --listen 127.0.0.1:0").stdout(Stdio::piped()).spawn()?;
        let link = BufReader::new(child.stdout.take().unwrap()).lines().next_line().await?.unwrap();
        let (url, token) = link.split_once("#token=").unwrap_or_else(|| panic!("{link}"));
        Ok(Self { _child: child, url: url.into(), token: token.into() })
    }

    /// A `GET`, or with a body a `POST`.
    async fn call(&self, token: &str, route: &str, body: Option<Value>) -> (u16, Value) {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let url = format!("{}api/{route}", self.url);
        let request = match body {
            None => client.get(url),
            Some(body) => {
                client.post(url).header("content-type", "application/json").body(body.to_string())
            }
        };
        let response = request.bearer_auth(token).send().await.unwrap();
        (response.status().as_u16(), serde_json::from_str(&response.text().await.unwrap()).unwrap())
    }

    async fn ask(&self, route: &str, body: Option<Value>) -> Value {
        let (status, answer) = self.call(&self.token, route, body).await;
        assert_eq!(status, 200, "{route}: {answer}");
        answer
    }
}

#[tokio::test]
async fn on_loopback_it_answers_only_the_token_that_it_has_printed() -> Test {
    let site = Site::new().await?;
    let (server, other) = (Server::start(&site).await?, Server::start(&site).await?);
    for token in ["", &other.token] {
        assert_eq!(server.call(token, "stats", None).await.0, 401);
        assert_eq!(server.call(token, "pause", Some(json!({ "subscriber": "s" }))).await.0, 401);
    }
    assert_eq!(server.ask("stats", None).await["readOnly"], false);
    Ok(())
}

#[tokio::test]
async fn it_follows_the_stores_and_queues_that_appear() -> Test {
    let site = Site::new().await?;
    let server = Server::start(&site).await?;
    assert_eq!(server.call(&server.token, "dead", None).await.0, 404);

    let bus = RelayBus::mongo(&site.db).await?;
    let worker = bus.worker().subscribe(failing("s")).register().await?;
    publish(&bus, ["a1"]).await?;
    worker.drain().await?;
    let stats = server.ask("stats", None).await;
    assert_eq!(json!([stats["subscribers"][0]["dead"], stats["mail"]]), json!([1, null]));

    let news = site.outbox("news").await?;
    let id = news.send(hello("x").build()?).await?.id;
    assert_eq!(server.ask("stats", None).await["otherMail"][0]["due"], 1);
    assert_eq!(
        server.ask("mail/jobs?state=queued&queue=news", None).await["items"][0]["id"],
        json!(id)
    );
    assert_eq!(server.call(&server.token, "mail/jobs?state=queued&queue=nwes", None).await.0, 404);
    server.ask("mail/pause", Some(json!({ "queue": "news" }))).await;
    assert_eq!(news.stats().await?.pauses.len(), 1);
    assert_eq!(server.ask("mail/cancel", Some(json!({ "id": id }))).await["state"], "cancelled");
    Ok(())
}
