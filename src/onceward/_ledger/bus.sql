-- name: claim
SELECT * FROM onceward.claim(
    %(inbox)s, %(epoch)s::bigint, %(holder)s::text, %(seconds)s * interval '1 second',
    %(most)s::integer, %(suspect)s::integer
)

-- name: put_off
UPDATE onceward.streams
SET owner = NULL, lost = 0, held_at = least(held_at, clock_timestamp()),
    app_notice_at = NULL, ledger_notice_at = NULL,
    due_at = clock_timestamp() + %(seconds)s::float8 * interval '1 second'
WHERE stream = ANY (%(streams)s) AND owner = %(epoch)s

-- name: give_back
UPDATE onceward.streams SET owner = NULL, due_at = opened_at
WHERE stream = ANY (%(streams)s) AND owner = %(epoch)s

-- name: come_back
UPDATE onceward.streams
SET owner = NULL, due_at = clock_timestamp() + %(seconds)s::float8 * interval '1 second'
WHERE stream = %(stream)s AND owner = %(epoch)s

-- name: claimed_by
SELECT 1 FROM onceward.streams JOIN onceward.leases ON epoch = owner
WHERE stream = %(stream)s AND owner = %(epoch)s AND holder = %(holder)s

-- name: open_held_lease
INSERT INTO onceward.leases (expires_at, holder)
VALUES (clock_timestamp() + %(seconds)s * interval '1 second', %(holder)s)
RETURNING epoch

-- name: renew_held_lease
UPDATE onceward.leases SET expires_at = clock_timestamp() + %(seconds)s * interval '1 second'
WHERE epoch = %(epoch)s AND holder = %(holder)s AND NOT ended AND expires_at > clock_timestamp()
RETURNING epoch

-- name: reap
SELECT onceward.reap(NULL, clock_timestamp())

-- name: held_on_bus
SELECT stream, extract(epoch FROM held_at)::float8 FROM onceward.streams
WHERE held_at IS NOT NULL AND app LIKE 'bus:%%'
  AND (%(inboxes)s::text[] IS NULL OR app = ANY (%(inboxes)s))
ORDER BY held_at, stream

-- name: unfinished_messages
SELECT stream FROM onceward.streams
WHERE app LIKE 'bus:%%' AND stream > %(after)s
  AND (due_at IS NOT NULL AND place IS NULL OR place IS NOT NULL OR held_at IS NOT NULL)
ORDER BY stream

-- name: producers
SELECT stream FROM onceward.streams WHERE stream > 'producer:' AND stream < 'producer;' ORDER BY 1

-- name: hold_arrival
SELECT onceward.hold_arrival(
    ROW(clock_timestamp(), clock_timestamp() + interval '1 second', %(id)s, %(kind)s, %(producer)s,
        %(destination)s, %(reason)s, %(body)s, %(room)s, %(share)s),
    %(most)s::integer, %(most_bytes)s::bigint
)

-- name: note_sender
WITH forgotten AS (
    DELETE FROM onceward.senders WHERE producer = %(producer)s AND place IN (
        SELECT place FROM onceward.senders WHERE producer = %(producer)s AND place <> %(place)s
        ORDER BY seen_at DESC OFFSET %(most)s - 1
    )
)
INSERT INTO onceward.senders VALUES (clock_timestamp(), %(producer)s, %(place)s)
ON CONFLICT (producer, place) DO UPDATE SET seen_at = excluded.seen_at

-- name: is_sender
SELECT 1 FROM onceward.senders WHERE producer = %(producer)s AND place = %(place)s

-- name: arrivals
SELECT id, kind, producer, destination, reason, extract(epoch FROM arrived_at)::float8
FROM onceward.arrivals ORDER BY arrived_at

-- name: due_arrivals
-- The longer one has waited, the less often it is tried.
WITH due AS (
    UPDATE onceward.arrivals
    SET due_at = clock_timestamp() + least(
        greatest((clock_timestamp() - arrived_at) / 4, interval '1 second'), interval '30 seconds'
    )
    WHERE id IN (
        SELECT id FROM onceward.arrivals WHERE due_at <= clock_timestamp() AND kind = ANY (%(kinds)s)
        ORDER BY due_at LIMIT %(most)s FOR UPDATE SKIP LOCKED
    )
    RETURNING arrived_at, id, kind, body
)
SELECT id, kind, body FROM due ORDER BY arrived_at

-- name: explain_arrival
UPDATE onceward.arrivals SET reason = %(reason)s WHERE id = %(id)s

-- name: drop_arrivals
DELETE FROM onceward.arrivals WHERE id = ANY (%(ids)s) RETURNING id

-- name: spend_nonce
WITH forgotten AS (
    DELETE FROM onceward.nonces WHERE nonce IN (
        SELECT nonce FROM onceward.nonces WHERE expires_at < now()
        ORDER BY expires_at LIMIT 10 FOR UPDATE SKIP LOCKED
    )
)
INSERT INTO onceward.nonces VALUES (to_timestamp(%(until)s), %(nonce)s)
ON CONFLICT DO NOTHING RETURNING nonce
