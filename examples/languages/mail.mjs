// Adds a mail to relaybus's BullMQ queue, waits until a worker has sent it, and prints the queue's counts.

import { Queue, QueueEvents } from "bullmq";

const connection = { url: process.env.RELAYBUS_BULLMQ_URL };
const queue = new Queue("mail", { connection });
const events = new QueueEvents("mail", { connection });
await events.waitUntilReady();

const job = await queue.add("mail", {
  from: "Shop <shop@example.com>",
  to: "ada@example.com",
  subject: "Hello from Node.js",
  text: "Hello.",
  idempotencyKey: "welcome-ada",
});
const receipt = await job.waitUntilFinished(events);

process.stdout.write(JSON.stringify({ receipt, counts: await queue.getJobCounts() }));
await Promise.all([events.close(), queue.close()]);
