-- name: tools
SELECT app, substr(code, 6), max(ARRAY[extract(epoch FROM opened_at)::bigint::text, stream])
FROM onceward.streams WHERE code LIKE 'tool:%%' AND stream LIKE 'effect:%%' GROUP BY app, code

-- name: streams_of_tool
SELECT stream FROM onceward.streams
WHERE app = %(app)s AND code = %(code)s AND stream LIKE 'effect:%%'

-- name: active_streams_of_tool
-- Those that have changed since then, and those that are held.
WITH changed AS MATERIALIZED (
    SELECT DISTINCT destination FROM onceward.log
    WHERE issued_at >= to_timestamp(%(since)s) AND destination LIKE 'effect:%%'
)
SELECT destination FROM changed
WHERE (SELECT app = %(app)s AND code = %(code)s FROM onceward.streams WHERE stream = destination)
UNION
SELECT stream FROM onceward.streams
WHERE app || '' = %(app)s AND code = %(code)s AND held_at IS NOT NULL AND owner IS NULL

-- name: claim_listing
-- One worker gets each turn. All are told when the next one is, and when the last was done.
WITH first AS (
    INSERT INTO onceward.listings (app, tool, due_at)
    VALUES (%(app)s, %(tool)s, clock_timestamp() + %(every)s * interval '1 second')
    ON CONFLICT DO NOTHING
), claimed AS (
    UPDATE onceward.listings SET due_at = clock_timestamp() + %(every)s * interval '1 second'
    WHERE app = %(app)s AND tool = %(tool)s AND due_at NOT BETWEEN
        clock_timestamp() AND clock_timestamp() + %(every)s * interval '1 second'
    RETURNING due_at
)
SELECT EXISTS (SELECT FROM claimed), extract(epoch FROM done_at)::float8,
       extract(epoch FROM coalesce((SELECT due_at FROM claimed), due_at) - clock_timestamp())::float8
FROM onceward.listings WHERE app = %(app)s AND tool = %(tool)s

-- name: end_listing
UPDATE onceward.listings
SET failure = %(failure)s, done_at = greatest(done_at, to_timestamp(%(done_at)s))
WHERE app = %(app)s AND tool = %(tool)s
