"""One batch of orders, booked twice at a faulty provider: with plain retries and with Onceward."""
