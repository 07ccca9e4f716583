//! Jobs in BullMQ's lists, and in none of them.

use super::*;

#[tokio::test]
async fn a_job_that_is_in_no_list_is_found_and_sent() -> Test {
    let rig = Rig::new().await?;
    rig.send(hello("sent")).await?;
    rig.drain().await?;
    rig.send(hello("ours")).await?;
    rig.queue.add("mail", foreign::job_file("theirs")).await?;
    rig.queue.add("mail", foreign::job_file("done by another worker")).job_id("done").await?;
    rig.redis(redis::cmd("HSET").arg("bull:mail:done").arg("processedOn").arg(1)).await?;
    rig.send(hello("later").scheduled_at(rig.clock.now() + DAY)).await?;
    rig.redis(redis::cmd("DEL").arg("bull:mail:wait")).await?;

    rig.clock.advance(HOUR);
    rig.drain().await?;
    let mut sent = rig.drain().await?;
    sent.sort();
    assert_eq!(sent, ["ours", "sent", "theirs"]);
    assert_eq!(rig.outbox.stats().await?.delayed, 1);
    Ok(())
}

#[tokio::test]
async fn an_erasure_reads_the_ids_of_the_queue_once_for_each_pass() -> Test {
    let mut reads = Vec::new();
    for count in [10, 700] {
        let rig = Rig::new().await?;
        rig.outbox.send_all(vec![hello("x").build()?; count]).await?;
        rig.send(hello("x").cc("bob@example.com")).await?;
        let erased = rig.outbox.erase_address("bob@example.com").cancel_unfinished().await?;
        assert_eq!(erased.mails, 1);
        reads.push(rig.info("cmdstat_lrange").await?.split(',').next().unwrap().to_owned());
    }
    assert_eq!(reads[0], reads[1]);
    Ok(())
}
