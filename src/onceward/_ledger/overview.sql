-- name: records_between
-- The planner must not see the limit, or it would hope to reach it soon by reading the whole log.
WITH stretch AS MATERIALIZED (
    SELECT FROM onceward.log WHERE issued_at >= %(start)s AND issued_at < %(end)s
)
SELECT count(*) FROM (SELECT FROM stretch LIMIT %(most)s) some_of_it

-- name: attempts_by_tool
-- An attempt's number and how it was seen stand at the start of its payload, ahead of all that a
-- tool returned. A late reply is a second record of the same attempt, and only the first counts.
WITH stretch AS MATERIALIZED (
    SELECT destination, effect_id, log_id, issued_at, route_status,
           CASE WHEN route_status = 'observed' THEN substring(payload FOR 120) END AS opening
    FROM onceward.log WHERE issued_at >= %(start)s AND issued_at < %(end)s
), observed AS (
    SELECT DISTINCT ON (effect_id, attempt) *,
           substring(opening FOR position(',' IN opening)) AS attempt
    FROM (SELECT * FROM stretch LIMIT %(most)s) some_of_it WHERE route_status = 'observed'
    ORDER BY effect_id, attempt, log_id
), ended AS MATERIALIZED (
    SELECT (SELECT ARRAY[app, code] FROM onceward.streams WHERE stream = destination) AS tool,
           floor(extract(epoch FROM issued_at - %(start)s) / %(step)s)::integer AS slot,
           substring(opening FROM position('"seen":' IN opening) + 7 FOR 9) = '"unknown"' AS unknown
    FROM observed
)
SELECT tool[1], tool[2], slot, count(*), count(*) FILTER (WHERE unknown)
FROM ended WHERE tool IS NOT NULL GROUP BY tool, slot

-- name: prunes_between
-- When a prune last took records of this stretch away, and when one last forgot whole streams. A
-- remainder is written after the records that it stands for, and says when those last changed.
-- It is searched as text, since PostgreSQL refuses to read JSON that has a NUL anywhere.
WITH stretch AS MATERIALIZED (
    SELECT issued_at, route_status, CASE WHEN route_status = 'pruned' THEN payload END AS payload
    FROM onceward.log WHERE issued_at >= %(start)s AND issued_at < %(end)s
)
SELECT max(issued_at) FILTER (WHERE EXISTS (
           SELECT FROM regexp_matches(encode(payload, 'escape'), '"changed":([0-9]{1,11})', 'g') hit
           WHERE hit[1]::bigint
                 BETWEEN extract(epoch FROM %(start)s) AND extract(epoch FROM issued_at)
       )),
       max(issued_at) FILTER (WHERE route_status = 'forgotten')
FROM (SELECT * FROM stretch LIMIT %(most)s) some_of_it
WHERE route_status IN ('pruned', 'forgotten')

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
