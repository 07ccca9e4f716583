"""Publishes orders through the intake, or receives them from a relay.

python orders.py place COUNT    needs MONGODB_URI
python orders.py receive        needs RELAYBUS_WEBHOOK_SECRET, and prints its port
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from bson import Timestamp
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from pymongo import MongoClient
from pymongo.client_session import ClientSession
from standardwebhooks import Webhook, WebhookVerificationError


def place(client: MongoClient[Any], number: int) -> None:
    db = client.get_default_database()
    order = {"number": number, "customer": f"py{number % 3}", "cents": 5_000_000_000}

    def write(session: ClientSession) -> None:
        event = {"type": "order.placed", "key": order["customer"], "payload": order}
        db.relaybus_intake.insert_one({**event, "ts": Timestamp(0, 0)}, session=session)
        db.orders.insert_one(dict(order), session=session)
        if number % 5 == 4:  # Out of stock: neither the order nor its event is kept.
            session.abort_transaction()

    with client.start_session() as session:
        session.with_transaction(write)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers["content-length"]))
        try:
            Webhook(os.environ["RELAYBUS_WEBHOOK_SECRET"]).verify(body, headers)
        except WebhookVerificationError:
            return self.send_error(401)
        event = from_http_event(HTTPMessage(headers, body))
        os.write(1, f"{json.dumps(event.get_data())}\n".encode())
        self.send_response(204)
        self.end_headers()


if sys.argv[1] == "place":
    with MongoClient[Any](os.environ["MONGODB_URI"]) as mongo:
        for n in range(int(sys.argv[2])):
            place(mongo, n)
else:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    print(server.server_port, flush=True)
    server.serve_forever()
