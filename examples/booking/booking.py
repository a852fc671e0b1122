"""Book a table: take a deposit with Stripe, find a table, and confirm by mail.

python booking.py ORDER CUSTOMER EMAIL GUESTS
"""

import os
import re
import smtplib
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from email.message import EmailMessage
from email.policy import SMTP

import stripe

import onceward as ow

# No address has a default, so that nothing is charged or mailed by accident.
STRIPE_URL = os.environ["STRIPE_URL"]
STRIPE_KEY = os.environ["STRIPE_KEY"]
SMTP_HOST = os.environ["SMTP_HOST"]
SMTP_PORT = int(os.environ["SMTP_PORT"])

TIMEOUT = float(os.environ.get("BOOKING_TIMEOUT", "10"))
# A promise about the provider: a request that we gave up on lands within this time, or never.
SETTLES_IN = float(os.environ.get("BOOKING_SETTLES_IN", "60"))

SENDER = "tables@restaurant.example"
DEPOSIT_PER_GUEST = 900
SEATS = {"window": 2, "corner": 4, "garden": 8}

app = ow.App(
    "booking",
    embedded="ONCEWARD_DATABASE_URL" not in os.environ,
    lease=float(os.environ.get("BOOKING_LEASE", "10")),
)

stripe.enable_telemetry = False
payments = stripe.StripeClient(
    STRIPE_KEY,
    base_addresses={"api": STRIPE_URL},
    http_client=stripe.RequestsClient(timeout=TIMEOUT),
    max_network_retries=0,  # Only Onceward knows when it is safe to send again.
).v1


@contextmanager
def stripe_refusals() -> Iterator[None]:
    """Name the errors that prove that nothing happened. Any other leaves the outcome unknown."""
    try:
        yield
    except stripe.RateLimitError as error:
        raise ow.NotSent(str(error)) from error
    except (stripe.CardError, stripe.InvalidRequestError, stripe.AuthenticationError) as error:
        raise ow.Refused(str(error)) from error


def outcome(record: stripe.Charge | stripe.Refund) -> str:
    if record.status == "succeeded":
        return record.id
    if record.status in ("failed", "canceled"):
        raise ow.Refused(f"{record.object} {record.id} {record.status}", stored=True)
    raise RuntimeError(f"{record.object} {record.id} is still {record.status}")


def find(records: Iterable[stripe.Charge | stripe.Refund]) -> object:
    """Match on the effect id: an earlier charge for the same order, since refunded, looks alike."""
    for record in records:
        if getattr(record.metadata, "effect_id", None) == ow.current().effect_id:
            return outcome(record)
    return ow.ABSENT


@app.tool(key="order", timeout=TIMEOUT, settles_in=SETTLES_IN)
def charge(order: str, customer: str, cents: int) -> str:
    metadata = {"order": order, "effect_id": ow.current().effect_id}
    with stripe_refusals():
        record = payments.charges.create(
            {"customer": customer, "amount": cents, "currency": "eur", "metadata": metadata}
        )
    return outcome(record)


@charge.lookup
def find_charge(order: str, customer: str, cents: int) -> object:
    # A list, since Stripe's search lags behind and would call a fresh charge absent.
    return find(payments.charges.list({"customer": customer}).auto_paging_iter())


@charge.undo(timeout=TIMEOUT, settles_in=SETTLES_IN)
def refund(result: str, order: str, customer: str, cents: int) -> str:
    metadata = {"order": order, "effect_id": ow.current().effect_id}
    with stripe_refusals():
        record = payments.refunds.create({"charge": result, "metadata": metadata})
    return outcome(record)


@refund.lookup
def find_refund(result: str, order: str, customer: str, cents: int) -> object:
    return find(payments.refunds.list({"charge": result}).auto_paging_iter())


def accepted(reply: tuple[int, bytes]) -> None:
    code, text = reply
    if 400 <= code < 500:
        raise ow.NotSent(f"{code} {text.decode(errors='replace')}")
    if 500 <= code < 600:
        raise ow.Refused(f"{code} {text.decode(errors='replace')}")
    if not 200 <= code < 400:
        raise smtplib.SMTPResponseException(code, text)


# Longer than the socket's timeout, so that a stall before the final dot ends as NotSent.
@app.tool(key="order", timeout=3 * TIMEOUT)
def send_confirmation(order: str, email: str, table: str) -> None:
    """A black box: SMTP neither deduplicates nor answers questions, and mail has no undo."""
    # Command by command, since `sendmail` does not say on which side of the final dot it failed.
    with closing(smtplib.SMTP(local_hostname="localhost", timeout=TIMEOUT)) as smtp:
        try:
            message = EmailMessage(SMTP)
            message["From"] = SENDER
            message["To"] = email
            message["Subject"] = f"Booking {order}"
            message["Message-ID"] = f"<{ow.current().effect_id}@restaurant.example>"
            message.set_content(f"The {table} table is yours.")
            accepted(smtp.connect(SMTP_HOST, SMTP_PORT))
            accepted(smtp.ehlo())
            accepted(smtp.mail(SENDER))
            accepted(smtp.rcpt(email))
            accepted(smtp.docmd("DATA"))
            smtp.send(re.sub(rb"(?m)^\.", b"..", message.as_bytes()))
        except ValueError as error:
            raise ow.Refused(f"cannot write to {email!r}: {error}") from error
        except OSError as error:
            raise ow.NotSent(str(error)) from error
        accepted(smtp.docmd("."))  # From here on, silence may mean that the mail is on its way.
        with suppress(OSError):
            smtp.putcmd("QUIT")


@app.step
def find_table(guests: int) -> str | None:
    """Stands in for a seating plan. A step, so that a re-run sees the same answer."""
    return next((table for table, seats in SEATS.items() if seats >= guests), None)


@app.workflow(key="order")
def book(order: str, customer: str, email: str, guests: int) -> str:
    charge(order, customer, guests * DEPOSIT_PER_GUEST)
    table = find_table(guests)
    if table is None:
        raise ValueError(f"no table for {guests}")  # Aborts, which refunds the deposit.
    send_confirmation.on_commit(order, email, table)
    return table


def main() -> None:
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    order, customer, email, guests = sys.argv[1:]
    try:
        with app:
            print(f"Booked the {book(order, customer, email, int(guests))} table.")
    except ow.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
