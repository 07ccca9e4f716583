//! A bus and an outbox in memory, with their dashboard on a port of its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::middleware::from_fn_with_state;
use relaybus::mail::audit::MemoryAudit;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{Job, JobId, Mail, Outbox};
use relaybus::testing::{MemorySession, TestBus};
use relaybus::{Dashboard, Deliveries, DeliveryState, Event, HandlerError, Operator, Subscriber};

use crate::browser::Browser;
use crate::network::Network;

#[derive(serde::Serialize, serde::Deserialize)]
struct Placed {
    order: String,
    failure_code: String,
}

impl Event for Placed {
    const NAME: &str = "order.placed";
    fn key(&self) -> Option<String> {
        Some(self.order.clone())
    }
}

pub struct Shop {
    pub kit: TestBus,
    pub operator: Operator<MemorySession>,
    pub outbox: Outbox<MemorySession>,
    pub transport: MemoryTransport,
    pub network: Arc<Network>,
    url: String,
}

impl Shop {
    /// Its subscriber `partner` fails every event for good, as `rejected` or `unavailable`, unless that is `flaky`.
    pub async fn new() -> Result<Self> {
        let kit = TestBus::memory();
        let partner = Subscriber::new("partner", ()).on(async |(), e: Placed, _| {
            if e.failure_code == "flaky" {
                return Err(HandlerError::retry("status 503"));
            }
            let code = if e.failure_code == "rejected" { "rejected" } else { "unavailable" };
            Err(HandlerError::fatal("the partner said no").code(code))
        });
        kit.subscribe(partner).await?;
        let outbox = kit.outbox().sender("shop@example.com").audit(MemoryAudit::new()).await?;
        let transport = MemoryTransport::new();
        kit.add(outbox.worker(transport.clone())).await;

        let network = Arc::<Network>::default();
        let dashboard = Dashboard::new(kit.bus()).outbox(&outbox).behind_own_login();
        let app = dashboard.router().layer(from_fn_with_state(network.clone(), Network::carry));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}/", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok(Self { operator: kit.bus().operator(), kit, outbox, transport, network, url })
    }

    pub async fn open(&self, browser: &Browser, page: &str) -> Result<()> {
        Ok(browser.client.goto(&format!("{}#/{page}", self.url)).await?)
    }

    /// Publishes an event for each order, with the order as its key and its id.
    pub async fn publish(&self, orders: &[&str], failure_code: &str) -> Result<()> {
        for &order in orders {
            let event = || Placed { order: order.into(), failure_code: failure_code.into() };
            self.kit.bus().transaction(async |tx| tx.publish(event()).id(order).await).await?;
        }
        Ok(())
    }

    pub async fn dead_letters(&self, orders: &[&str], failure_code: &str) -> Result<()> {
        self.publish(orders, failure_code).await?;
        self.drain().await
    }

    /// Runs what is due, a second later than the last time.
    pub async fn drain(&self) -> Result<()> {
        self.kit.clock().advance(Duration::from_secs(1));
        self.kit.drain().await?;
        Ok(())
    }

    /// The orders whose delivery is in this state.
    pub async fn orders(&self, state: DeliveryState) -> Result<Vec<String>> {
        let page = self.operator.list(&Deliveries::all().state(state)).await?;
        Ok(page.items.into_iter().map(|delivery| delivery.event_id).collect())
    }

    /// From now on each order gets a mail.
    pub async fn confirm_orders(&self) -> Result<()> {
        let confirm = self.outbox.subscriber("confirmation", ()).on(async |(), e: Placed, _| {
            let mail = Mail::with_subject(format!("Order {}", e.order)).text("Thank you.");
            Ok(vec![mail.to("ada@example.com").build()?])
        });
        Ok(self.kit.subscribe(confirm).await?)
    }

    /// A mail whose one attempt has ended in this way.
    pub async fn troubled_mail(&self, subject: &str, kind: SendErrorKind) -> Result<JobId> {
        let mail = Mail::with_subject(subject).text("Thank you.").to("ada@example.com").build()?;
        let id = self.outbox.send(mail).await?.id;
        self.transport.fail_next(SendError::new(kind, "the server hung up"));
        self.drain().await?;
        Ok(id)
    }

    pub async fn job(&self, id: &JobId) -> Result<Job> {
        self.outbox.get(id).await?.context("the job is gone")
    }
}

pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
