"""What Stripe documents and localstripe lacks: saved answers, clashes and late outcomes."""

import copy
import threading
import time
from urllib.parse import parse_qsl

from onceward.connectors.stripe import Stripe

KEY = "sk_test_" + "standin" * 3
DAY = 86400


def without_keys(settles_in):
    """The connector with the contract of a provider that has only the lookups."""
    return type("Keyless", (Stripe,), {"_contract": {"settles_in": settles_in}})


def error(status, kind, message):
    return status, {"error": {"type": kind, "message": message}}


class StandIn:
    """Each write takes the next word of `script` as its fate."""

    def __init__(self):
        self.script = []
        self.records = {}
        self.writes = []
        self.reads = []
        self.readable = self.lists = True
        self.hold_for = 7 * DAY
        self.finish = threading.Event()
        self.after_page = lambda: None
        self._saved = {}

    def all(self, kind):
        return [record for record in list(self.records.values()) if record["object"] == kind]

    def __call__(self, request):
        if (given := request.headers["authorization"].split()[-1]) != KEY:
            return error(401, "invalid_request_error", f"Invalid API Key provided: {given}")
        if request.method == "GET":
            self.reads.append(request)
            shown = self.readable and (self.lists or request.path.count("/") > 2)
            return self._read(request) if shown else error(503, "api_error", "away")
        key = request.headers["idempotency-key"]
        self.writes.append((request.path, key))
        fate = self.script.pop(0) if self.script else None
        if fate == "rate limit":
            return error(429, "invalid_request_error", "Too many requests")
        if fate in (401, 403, 408):
            return error(fate, "invalid_request_error", "Turned away")
        if fate == "invalid":
            return error(400, "invalid_request_error", "Invalid integer")
        if fate == "other arguments" or self._saved.get(key, [request.body])[0] != request.body:
            return error(400, "idempotency_error", "That key had other parameters")
        if key in self._saved:
            if (answer := self._saved[key][1]) is None:
                return error(409, "idempotency_error", "That key is in use")
            return *answer, {"Idempotent-Replayed": "true"}
        self._saved[key] = request.body, None
        if fate == "slow":
            threading.Thread(target=self._finish_later, args=(key, request), daemon=True).start()
            return None
        answer = None if fate == "500 before" else self.execute(request, fate)
        if fate in ("500 before", "500 after"):
            answer = error(500, "api_error", "Something went wrong")
            self.interrupted = request
        self._saved[key] = request.body, copy.deepcopy(answer)
        return None if fate == "lose reply" else answer

    def _finish_later(self, key, request):
        self.finish.wait(60)
        self._saved[key] = request.body, copy.deepcopy(self.execute(request))

    def execute(self, request, fate=None):
        form = dict(parse_qsl(request.body.decode()))
        _, _, kind, *rest = request.path.split("/")
        if rest:
            intent = self.records[rest[0]]
            if intent["status"] != "requires_capture":
                return error(400, "invalid_request_error", f"It is {intent['status']}")
            intent["status"] = {"capture": "succeeded", "cancel": "canceled"}[rest[1]]
            return 200, intent
        if form.get("payment_intent") == "pi_missing":
            return error(400, "invalid_request_error", "No such payment_intent")
        usual = "requires_capture" if form.get("capture_method") == "manual" else "succeeded"
        record = {name: value for name, value in form.items() if "[" not in name} | {
            "id": f"{'re' if kind == 'refunds' else 'pi'}_{len(self.records)}",
            "object": kind.removesuffix("s"),
            "created": int(time.time()),
            "status": fate if fate in ("pending", "processing", "requires_action") else usual,
            "metadata": {n[9:-1]: v for n, v in form.items() if n.startswith("metadata[")},
        }
        self.records[record["id"]] = record
        if form.get("payment_method") == "pm_declined":
            record["status"] = "requires_payment_method"
            record["last_payment_error"] = {"message": "Your card was declined."}
            return error(402, "card_error", "Your card was declined.")
        return 200, record

    def _read(self, request):
        _, _, kind, *rest = request.path.split("/")
        query = dict(request.query)
        if rest and rest[0] not in self.records:
            return error(404, "invalid_request_error", "No such record")
        if rest:
            return 200, self._shown(self.records[rest[0]], expands=bool(query))
        since, expands = int(query.pop("created[gte]", 0)), query.pop("expand[0]", None)
        limit, after = int(query.pop("limit")), query.pop("starting_after", None)
        found = [r for r in self.all(kind.removesuffix("s"))[::-1] if query.items() <= r.items()]
        if after:
            found = found[[record["id"] for record in found].index(after) + 1 :]
        found = [self._shown(record, expands) for record in found if record["created"] >= since]
        self.after_page()
        return 200, {"object": "list", "data": found[:limit], "has_more": len(found) > limit}

    def _shown(self, record, expands):
        card = {"type": "card", "card": {"capture_before": record["created"] + self.hold_for}}
        return record | {"latest_charge": {"payment_method_details": card} if expands else "ch_1"}
