// Does to the queue `mail` what its arguments say, with BullMQ 5 or 6.

import { Buffer } from "node:buffer";

import { Queue as Queue6 } from "bullmq";
import { Queue as Queue5 } from "bullmq5";

const [version, ...steps] = process.argv.slice(2);
const options = { connection: { url: process.env.RELAYBUS_BULLMQ_URL } };
const queue = version === "5" ? new Queue5("mail", options) : new Queue6("mail", options);

/** @param {string} subject */
const mail = (subject) => ({
  from: { name: "Shop", address: "shop@example.com" },
  to: [{ name: "Ada", address: "ada@example.com" }],
  subject,
  text: "Hello.",
  attachments: [
    { filename: "buffer.pdf", content: Buffer.from([0, 255]) },
    { filename: "array.pdf", content: Uint8Array.from({ length: 12 }, (_, at) => at) },
    { filename: "note.txt", content: "Thank you" },
  ],
});

for (const step of steps) {
  const [action, subject = action] = step.split("=");
  if (action === "pause") {
    await queue.pause();
  } else if (action === "resume") {
    await queue.resume();
  } else if (action === "reuse") {
    await queue.add("mail", mail(subject), { jobId: "reminder", removeOnComplete: true });
  } else if (action === "latest") {
    const deduplication = { id: "digest", keepLastIfActive: true };
    await queue.add("mail", mail(subject), { deduplication });
  } else {
    await queue.add("mail", mail(subject));
  }
}
await queue.close();
