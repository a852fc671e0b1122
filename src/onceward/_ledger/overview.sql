-- name: records_between
-- The planner must not see the limit, or it would hope to reach it soon by reading the whole log.
WITH stretch AS MATERIALIZED (
    SELECT FROM onceward.log WHERE issued_at >= %(start)s AND issued_at < %(end)s
)
SELECT count(*) FROM (SELECT FROM stretch LIMIT %(most)s) some_of_it

-- name: attempts_by_tool
-- How an attempt was seen stands at the start of its payload, ahead of all that a tool returned.
WITH stretch AS MATERIALIZED (
    SELECT destination, issued_at, route_status,
           CASE WHEN route_status = 'observed' THEN substring(payload FOR 120) END AS opening
    FROM onceward.log WHERE issued_at >= %(start)s AND issued_at < %(end)s
), ended AS MATERIALIZED (
    SELECT (SELECT ARRAY[app, code] FROM onceward.streams WHERE stream = destination) AS tool,
           floor(extract(epoch FROM issued_at - %(start)s) / %(step)s)::integer AS slot,
           substring(opening FROM position('"seen":' IN opening) + 7 FOR 9) = '"unknown"' AS unknown
    FROM (SELECT * FROM stretch LIMIT %(most)s) some_of_it WHERE route_status = 'observed'
)
SELECT tool[1], tool[2], slot, count(*), count(*) FILTER (WHERE unknown)
FROM ended WHERE tool IS NOT NULL GROUP BY tool, slot

-- name: holds_by_tool
WITH held AS MATERIALIZED (
    SELECT app, code, greatest(0, date_part('epoch', now() - held_at)) AS age
    FROM onceward.streams
    WHERE held_at IS NOT NULL AND app NOT LIKE 'bus:%%' AND (
        held_at <= now() OR code = 'loss' OR owner IS NOT NULL AND owner NOT IN (
            SELECT epoch FROM onceward.leases WHERE NOT ended AND expires_at > now()
        )
    )
)
SELECT app, code, width_bucket(age, %(ages)s::float8[]), count(*), max(age)
FROM (SELECT * FROM held LIMIT %(most)s) some_of_it GROUP BY 1, 2, 3

-- name: begun_between
WITH stretch AS MATERIALIZED (
    SELECT destination, issued_at, log_id FROM onceward.log
    WHERE issued_at >= %(start)s AND issued_at < %(end)s
)
SELECT issued_at, destination, app, label, listed.state
FROM (
    SELECT * FROM stretch
    WHERE log_id = 1 AND (issued_at, destination) < (%(before)s, %(stream)s)
    ORDER BY issued_at DESC, destination DESC
) first, LATERAL (
    SELECT app, label,
           CASE WHEN blocked OR held_at <= now() AND topic IS DISTINCT FROM 'residue'
                THEN 'held' ELSE state END AS state
    FROM onceward.streams WHERE stream = destination AND label IS NOT NULL OFFSET 0
) listed
WHERE (%(app)s::text IS NULL OR app = %(app)s) AND (%(state)s::text IS NULL OR state = %(state)s)
ORDER BY issued_at DESC, destination DESC LIMIT %(most)s
