//! The test kit itself, and the servers that it starts.

use std::process::Stdio;

use relaybus::testing::{MongoServer, TestBus};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
#[should_panic(expected = "found 0 among 1 published events:\n  note {\"label\":\"a1\"}")]
async fn a_failed_assertion_shows_what_was_published() {
    let kit = TestBus::memory();
    publish(kit.bus(), ["a1"]).await.unwrap();
    kit.assert_not_published(|_: &Memo| true).await;
    kit.assert_published_once(|e: &Note| e.label == "a2").await;
}

#[tokio::test]
async fn a_kit_on_mongodb_takes_its_database_with_it() -> Test {
    let kit = TestBus::mongo().await?;
    let db = kit.database().clone();
    assert_eq!(db.list_collection_names().await?.len(), 5);
    drop(kit);
    assert_eq!(db.list_collection_names().await?, [""; 0]);
    Ok(())
}

#[cfg(unix)]
#[tokio::test]
async fn a_server_dies_with_its_parent() -> Test {
    if child_role().is_some() {
        let server = MongoServer::start_standalone().await?;
        println!("\nport {}", server.port().unwrap());
        std::future::pending::<()>().await;
    }
    let mut parent = child_process("parent").stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(parent.stdout.take().unwrap()).lines();
    let port: u16 = loop {
        if let Some(port) = lines.next_line().await?.unwrap().strip_prefix("port ") {
            break port.parse()?;
        }
    };
    let is_up = async || TcpStream::connect(("127.0.0.1", port)).await.is_ok();
    assert!(is_up().await);
    parent.kill().await?;
    eventually(false, is_up).await;
    Ok(())
}

#[tokio::test]
async fn a_machine_with_no_way_to_mongodb_is_told_the_ways() -> Test {
    if child_role().is_some() {
        return Ok(MongoServer::shared().await.map(drop)?);
    }
    let empty = tempfile::tempdir()?;
    let mut bare = child_process("bare");
    bare.env_remove("MONGODB_URI").env("PATH", empty.path()).env("XDG_CACHE_HOME", empty.path());
    bare.env("DOCKER_HOST", format!("unix://{}/none.sock", empty.path().display()));
    let said = String::from_utf8(bare.stderr(Stdio::piped()).output().await?.stderr)?;
    for way in ["MONGODB_URI", "`mongod` on the PATH", "Docker", "`micromamba` on the PATH"] {
        assert!(said.contains(way), "{said}");
    }
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn a_kit_in_memory_runs_mail_on_its_clock_and_shows_none_of_it_raw() -> Test {
    use relaybus::Clock;
    use relaybus::mail::audit::LogAudit;
    use relaybus::mail::{Console, Mail};

    if child_role().is_some() {
        let kit = TestBus::memory();
        let outbox = kit.outbox().sender("shop@example.com").strict_audit(LogAudit::new()).await?;
        kit.add(outbox.worker(Console::new())).await;
        let mail = Mail::with_subject("Hi").text("\u{1b}[2Jcleared").to("ada@example.com");
        outbox.send(mail.scheduled_at(kit.clock().now() + HOUR).build()?).await?;
        assert_eq!(kit.drain().await?.completed, 0);
        kit.clock().advance(HOUR);
        assert_eq!(kit.drain().await?.completed, 1);
        return Ok(());
    }
    let output = child_process("console").stdout(Stdio::piped()).output().await?;
    let printed = String::from_utf8(output.stdout)?;
    assert!(output.status.success() && printed.contains("│ \u{fffd}[2Jcleared"), "{printed}");
    Ok(())
}
