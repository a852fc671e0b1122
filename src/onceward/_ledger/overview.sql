-- name: size_between
-- How many records, and how many bytes in those of the given kinds. The planner must not see the
-- limit, or it would hope to reach it soon by reading the whole log.
WITH stretch AS MATERIALIZED (
    SELECT CASE WHEN route_status = ANY(%(kinds)s) THEN octet_length(payload) END AS bytes
    FROM onceward.log WHERE issued_at >= %(start)s AND issued_at < %(end)s
)
SELECT count(*), coalesce(sum(bytes), 0) FROM (SELECT * FROM stretch LIMIT %(most)s) some_of_it

-- name: kinds_between
-- The records of the given kinds, as far as the limits reach, each stream's in order.
WITH stretch AS MATERIALIZED (
    SELECT destination, effect_id, log_id, issued_at, route_status,
           CASE WHEN route_status = ANY(%(kinds)s) THEN payload END AS payload
    FROM onceward.log WHERE issued_at >= %(start)s AND issued_at < %(end)s
), wanted AS (
    SELECT *, sum(octet_length(payload)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
    FROM (SELECT * FROM stretch LIMIT %(most)s) some_of_it WHERE payload IS NOT NULL
)
SELECT route_status, effect_id, issued_at, payload, app, code
FROM wanted LEFT JOIN LATERAL (
    SELECT app, code FROM onceward.streams WHERE stream = destination OFFSET 0
) listed ON true
WHERE bytes <= %(bytes)s ORDER BY log_id

-- name: holds_by_tool
-- Names each of the first streams, for its records to be read, and only counts the others. Those
-- come first of which a row says least. What waits for a paused tool goes out by itself.
WITH held AS MATERIALIZED (
    SELECT stream, app, code, topic, greatest(0, date_part('epoch', now() - held_at)) AS age
    FROM onceward.streams
    WHERE held_at IS NOT NULL AND (topic IS DISTINCT FROM 'pause' OR fault IS NOT NULL) AND (
        held_at <= now() OR code = 'loss' OR owner IS NOT NULL AND owner NOT IN (
            SELECT epoch FROM onceward.leases WHERE NOT ended AND expires_at > now()
        )
    )
), listed AS (
    SELECT app, code, age, CASE WHEN row_number() OVER (
        ORDER BY stream LIKE 'effect:%%' OR stream LIKE 'message:%%', topic IS NOT NULL
    ) <= %(named)s THEN stream END AS stream
    FROM (SELECT * FROM held LIMIT %(most)s) some_of_it
    UNION ALL
    SELECT 'bus:' || destination, 'arrival',
           greatest(0, date_part('epoch', now() - arrived_at)), NULL
    FROM onceward.arrivals
)
SELECT app, code, width_bucket(age, %(ages)s::float8[]), count(*), max(age), stream
FROM listed GROUP BY 1, 2, 3, 6

-- name: begun_between
WITH stretch AS MATERIALIZED (
    SELECT destination, issued_at, log_id FROM onceward.log
    WHERE issued_at >= %(start)s AND issued_at < %(end)s
)
SELECT issued_at, destination, app, id, listed.state
FROM (
    SELECT * FROM stretch
    WHERE log_id = 1 AND (issued_at, destination) < (%(before)s, %(stream)s)
    ORDER BY issued_at DESC, destination DESC
) first, LATERAL (
    SELECT app, CASE WHEN stream ^@ 'workflow:' THEN stream ELSE label END AS id,
           CASE WHEN blocked OR held_at <= now() AND topic IS DISTINCT FROM 'residue'
                THEN 'held'
                WHEN state = 'open' AND topic ^@ 'queued:' THEN 'waiting' ELSE state END AS state
    FROM onceward.streams WHERE stream = destination AND label IS NOT NULL OFFSET 0
) listed
WHERE (%(app)s::text IS NULL OR app = %(app)s) AND (%(state)s::text IS NULL OR state = %(state)s)
ORDER BY issued_at DESC, destination DESC LIMIT %(most)s
