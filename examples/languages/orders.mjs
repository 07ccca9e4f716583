// Publishes orders through the intake, or receives them from a relay.
//
// node orders.mjs place COUNT    needs MONGODB_URI
// node orders.mjs express        receives with Express. It needs RELAYBUS_WEBHOOK_SECRET, and prints its port
// node orders.mjs sdk            the same with the CloudEvents SDK, for a relay with --cloudevents-content-type

import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { HTTP } from "cloudevents";
import express from "express";
import { MongoClient, Timestamp } from "mongodb";
import { Webhook } from "standardwebhooks";

/** @type {(client: MongoClient, number: number) => Promise<void>} */
const place = (client, number) => client.withSession((session) => session.withTransaction(async () => {
  const order = { number, customer: `js${number % 3}`, cents: 5_000_000_000 };
  const event = { type: "order.placed", key: order.customer, payload: order };
  await client.db().collection("relaybus_intake").insertOne({ ...event, ts: new Timestamp(0n) }, { session });
  await client.db().collection("orders").insertOne({ ...order }, { session });
  // Out of stock: neither the order nor its event is kept.
  if (number % 5 === 4) await session.abortTransaction();
}));

/** @type {(body: string | Buffer, headers: import("node:http").IncomingHttpHeaders) => unknown} */
const verify = (body, headers) => new Webhook(process.env.RELAYBUS_WEBHOOK_SECRET ?? "")
  .verify(body, /** @type {Record<string, string>} */ (headers));

// The signature is of the bytes as they came. If `verify` throws, Express answers 403.
const withExpress = express()
  .use(express.json({ limit: "1mb", verify: (request, _, body) => verify(body, request.headers) }))
  .post("/", (request, response) => {
    console.log(JSON.stringify(request.body.data));
    response.status(204).end();
  });

/** @type {import("node:http").RequestListener} */
async function withSdk(request, response) {
  const { headers } = request;
  const body = await text(request).catch(() => "");
  try {
    verify(body, headers);
  } catch {
    return void response.writeHead(401).end();
  }
  const [event] = [HTTP.toEvent({ headers, body })].flat();
  console.log(JSON.stringify(event.data));
  response.writeHead(204).end();
}

if (process.argv[2] === "place") {
  const client = new MongoClient(process.env.MONGODB_URI ?? "");
  for (let n = 0; n < Number(process.argv[3]); n++) await place(client, n);
  await client.close();
} else {
  const receive = process.argv[2] === "sdk" ? withSdk : withExpress;
  const server = createServer(receive).listen(0, "127.0.0.1", () => {
    console.log(String(/** @type {import("node:net").AddressInfo} */ (server.address()).port));
  });
}
