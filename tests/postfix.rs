//! Mail through a real Postfix. It needs Debian's package `postfix`, and root, as Postfix itself does.
//!
//! Each test starts an instance of its own in a temporary folder. That listens on loopback, asks no name
//! server, and has no service that could pass a mail on: what it takes, it discards.

#![cfg(unix)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use relaybus::mail::{Mail, Outbox, Smtp};
use relaybus::testing::{ManualClock, MemoryOutbox, MemorySession};
use relaybus::{ObstacleKind, Worker};
use tempfile::TempDir;

type Test = anyhow::Result<()>;

const SERVICES: &str = "\
cleanup unix n - n - 0 cleanup
qmgr unix n - n 300 1 qmgr
rewrite unix - - n - - trivial-rewrite
bounce unix - - n - 0 bounce
defer unix - - n - 0 bounce
trace unix - - n - 0 bounce
discard unix - - n - - discard
proxymap unix - - n - - proxymap
anvil unix - - n - 1 anvil
postlog unix-dgram n - n - 1 postlogd
";

/// What a server has that takes mail only after a login.
const LOGIN_NEEDED: &str = "smtpd_recipient_restrictions = permit_sasl_authenticated, reject";

struct Postfix {
    folder: TempDir,
    port: u16,
}

impl Postfix {
    fn start(rules: &str) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        // Its services run as the user `postfix`.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755))?;
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        for name in ["config", "queue"] {
            fs::create_dir(folder.path().join(name))?;
        }
        let services = format!("127.0.0.1:{port} inet n - n - - smtpd\n{SERVICES}");
        fs::write(folder.path().join("config/master.cf"), services)?;
        let postfix = Self { folder, port };
        postfix.start_with(rules)?;
        Ok(postfix)
    }

    fn start_with(&self, rules: &str) -> Test {
        let folder = self.folder.path().display();
        let settings = format!(
            "compatibility_level = 3.6
queue_directory = {folder}/queue
data_directory = {folder}/data
maillog_file_prefixes = {folder}
maillog_file = {folder}/log
myhostname = mail.test
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
mynetworks = 127.0.0.0/8
mydestination =
alias_maps =
smtpd_peername_lookup = no
default_transport = discard
relay_transport = discard
local_transport = discard
in_flow_delay = 0
{rules}
"
        );
        let path = self.folder.path().join("config/main.cf");
        fs::write(&path, settings)?;
        // Postfix waits for a file that has only just been written.
        fs::File::open(path)?.set_modified(std::time::UNIX_EPOCH)?;
        self.run("start")
    }

    fn restart_with(&self, rules: &str) -> Test {
        self.run("stop")?;
        self.start_with(rules)
    }

    fn run(&self, action: &str) -> Test {
        let mut command = Command::new("/usr/sbin/postfix");
        command.arg("-c").arg(self.folder.path().join("config")).arg(action);
        let status = command.status().context("install the package `postfix`")?;
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        ensure!(status.success(), "`postfix {action}` failed, as it does without root\n{log}");
        Ok(())
    }
}

impl Drop for Postfix {
    fn drop(&mut self) {
        let _ = self.run("stop");
    }
}

/// An outbox on a manual clock, with one worker at default settings.
struct Shop {
    clock: ManualClock,
    store: MemoryOutbox,
    outbox: Outbox<MemorySession>,
    worker: Worker,
}

impl Shop {
    async fn sending_through(postfix: &Postfix) -> anyhow::Result<Self> {
        let clock = ManualClock::new();
        let store = MemoryOutbox::new().clock(clock.clone());
        let outbox = Outbox::builder(store.clone()).sender("shop@shop.test").await?;
        let smtp = Smtp::from_url(&format!("smtp://127.0.0.1:{}?hello=shop.test", postfix.port))?;
        Ok(Self { worker: outbox.worker(smtp).into(), clock, store, outbox })
    }

    async fn send(&self, count: usize, domain: &str) -> Test {
        for number in 0..count {
            let mail = Mail::with_subject("x").text("x").to(format!("{number}@{domain}"));
            self.outbox.send(mail.build()?).await?;
        }
        Ok(self.worker.drain().await.map(drop)?)
    }

    async fn pass(&self, minutes: u64) -> Test {
        self.clock.advance(Duration::from_secs(60 * minutes));
        Ok(self.worker.drain().await.map(drop)?)
    }

    /// How many mails are accepted, and how many have failed.
    async fn finished(&self) -> anyhow::Result<(u64, u64)> {
        let stats = self.outbox.stats().await?;
        Ok((stats.accepted, stats.failed))
    }
}

#[tokio::test]
async fn mail_waits_uncharged_while_postfix_refuses_all_of_it() -> Test {
    let postfix = Postfix::start("")?;
    for (rules, reply) in [
        (LOGIN_NEEDED, "Recipient address rejected: Access denied"),
        ("smtpd_relay_restrictions = reject_unauth_destination", "Relay access denied"),
        ("smtpd_end_of_data_restrictions = check_client_access static:{REJECT no}", "554 5.7.1"),
    ] {
        postfix.restart_with(rules)?;
        let shop = Shop::sending_through(&postfix).await?;
        shop.send(10, "customer.test").await?;
        for _ in 0..12 {
            shop.pass(60).await?;
        }
        let attempts: u32 = shop.store.jobs().iter().map(|job| job.progress.attempts).sum();
        assert_eq!((shop.finished().await?, attempts), ((0, 0), 0), "{rules}");
        let wait = shop.outbox.stats().await?.waits.remove(0);
        assert_eq!(wait.kind, ObstacleKind::MailTransportDown);
        assert!(wait.detail.as_ref().is_some_and(|detail| detail.contains(reply)), "{wait:?}");

        postfix.restart_with("")?;
        shop.pass(1).await?;
        assert_eq!(shop.finished().await?, (10, 0), "{rules}");
    }
    Ok(())
}

#[tokio::test]
async fn the_same_words_fail_only_the_mail_that_postfix_refuses_among_others() -> Test {
    let rules = "smtpd_recipient_restrictions = check_recipient_access inline:{barred.test=REJECT}";
    let postfix = Postfix::start(rules)?;
    let shop = Shop::sending_through(&postfix).await?;
    shop.send(6, "barred.test").await?;
    for _ in 0..6 {
        shop.pass(1).await?;
    }
    assert_eq!(shop.finished().await?, (0, 0), "nothing tells yet whose fault it is");
    shop.send(1, "customer.test").await?;
    assert_eq!(shop.finished().await?, (1, 6));
    Ok(())
}

#[tokio::test]
async fn an_unknown_user_is_final_at_once() -> Test {
    let rules = "relay_domains = staff.test\nrelay_recipient_maps = inline:{0@staff.test=yes}";
    let postfix = Postfix::start(rules)?;
    let shop = Shop::sending_through(&postfix).await?;
    shop.send(6, "staff.test").await?;
    assert_eq!(shop.finished().await?, (1, 5));
    Ok(())
}
