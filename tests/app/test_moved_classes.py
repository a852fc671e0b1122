"""What a step has stored of Onceward's own classes is read after a release has moved them."""

import json
from typing import Any

import onceward as ow
from onceward._app.values import exceptions
from onceward._app.values.codec import Codec
from onceward._core.safety import secrets


def moved(stored, kind):
    text = json.dumps(stored)
    assert kind.__module__ in text
    return json.loads(text.replace(kind.__module__, "onceward._somewhere.before"))


def test_an_exception():
    stored = exceptions.stored(ow.Refused("no"), secrets.NONE)
    assert type(exceptions.revived(moved(stored, ow.Refused))) is ow.Refused


def test_a_value():
    codec, status = Codec("The result", Any, 1 << 16), ow.Status("book:7", "open")
    assert codec.restore(moved(codec.store(status), ow.Status)) == status
