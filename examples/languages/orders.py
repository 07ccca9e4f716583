"""Publishes orders through the intake, or receives them from a relay.

python orders.py place COUNT    needs MONGODB_URI
python orders.py flask          receives with Flask; needs RELAYBUS_WEBHOOK_SECRET, prints its port
python orders.py fastapi        the same with FastAPI
python orders.py sdk            the same with the CloudEvents SDK, for --cloudevents-content-type
"""

import json
import os
import socket
import sys
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import fastapi
import flask
import uvicorn
from bson import Timestamp
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from pydantic import BaseModel
from pymongo import MongoClient
from pymongo.client_session import ClientSession
from standardwebhooks import Webhook, WebhookVerificationError
from werkzeug.serving import make_server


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


def is_signed(body: bytes, headers: Iterable[tuple[str, str]]) -> bool:
    try:
        Webhook(os.environ["RELAYBUS_WEBHOOK_SECRET"]).verify(body, dict(headers))
    except WebhookVerificationError:
        return False
    return True


def handle(order: Any) -> None:
    os.write(1, f"{json.dumps(order)}\n".encode())


flask_app = flask.Flask(__name__)


@flask_app.post("/")
def with_flask() -> tuple[str, int]:
    if not is_signed(flask.request.get_data(), flask.request.headers.items()):
        flask.abort(401)
    handle(flask.request.get_json()["data"])
    return "", 204


class Event(BaseModel):
    data: Any


fastapi_app = fastapi.FastAPI()


@fastapi_app.post("/", status_code=204)
async def with_fastapi(event: Event, request: fastapi.Request) -> None:
    if not is_signed(await request.body(), request.headers.items()):
        raise fastapi.HTTPException(401)
    handle(event.data)


class WithSdk(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers["content-length"]))
        if not is_signed(body, headers.items()):
            return self.send_error(401)
        handle(from_http_event(HTTPMessage(headers, body)).get_data())
        self.send_response(204)
        self.end_headers()


if sys.argv[1] == "place":
    with MongoClient[Any](os.environ["MONGODB_URI"]) as mongo:
        for n in range(int(sys.argv[2])):
            place(mongo, n)
elif sys.argv[1] == "fastapi":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(fastapi_app, access_log=False)).run([listener])
else:
    server = (
        ThreadingHTTPServer(("127.0.0.1", 0), WithSdk)
        if sys.argv[1] == "sdk"
        else make_server("127.0.0.1", 0, flask_app, threaded=True)
    )
    print(server.server_address[1], flush=True)
    server.serve_forever()
