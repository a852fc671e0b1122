-- name: unnoticed_in_apps
-- Hands out streams that may have a hold of which no notice has gone out. They come due again
-- after some seconds, in case their taker dies. Any write to a stream wipes the mark.
WITH due AS (
    SELECT stream FROM unnest(%(apps)s::text[]) asked, LATERAL (
        SELECT stream FROM onceward.streams
        WHERE held_at IS NOT NULL AND owner IS NULL
          AND app = asked AND coalesce(app_notice_at, held_at) <= now()
        ORDER BY coalesce(app_notice_at, held_at) LIMIT %(most)s FOR UPDATE SKIP LOCKED
    ) free
), overrun AS (
    SELECT stream FROM onceward.streams
    WHERE owner = ANY (ARRAY(SELECT epoch FROM onceward.leases WHERE NOT ended))
      AND (app = ANY (%(apps)s) AND coalesce(app_notice_at, held_at) <= now()) IS TRUE
    LIMIT %(most)s FOR UPDATE SKIP LOCKED
)
UPDATE onceward.streams SET app_notice_at = now() + %(seconds)s * interval '1 second'
WHERE stream = ANY (ARRAY(SELECT stream FROM due UNION ALL SELECT stream FROM overrun))
RETURNING stream, app, app_notice_at

-- name: noticed_in_apps
UPDATE onceward.streams SET app_notice_at = to_timestamp(seen.again)
FROM unnest(%(streams)s::text[], %(again)s::float8[]) seen (name, again)
WHERE stream = seen.name AND app_notice_at = %(mark)s

-- name: unnoticed_in_ledger
WITH due AS (
    SELECT stream FROM onceward.streams
    WHERE held_at IS NOT NULL AND owner IS NULL AND coalesce(ledger_notice_at, held_at) <= now()
    ORDER BY coalesce(ledger_notice_at, held_at) LIMIT %(most)s FOR UPDATE SKIP LOCKED
), overrun AS (
    SELECT stream FROM onceward.streams
    WHERE owner = ANY (ARRAY(SELECT epoch FROM onceward.leases WHERE NOT ended))
      AND (coalesce(ledger_notice_at, held_at) <= now()) IS TRUE
    LIMIT %(most)s FOR UPDATE SKIP LOCKED
)
UPDATE onceward.streams SET ledger_notice_at = now() + %(seconds)s * interval '1 second'
WHERE stream = ANY (ARRAY(SELECT stream FROM due UNION ALL SELECT stream FROM overrun))
RETURNING stream, app, ledger_notice_at

-- name: noticed_in_ledger
UPDATE onceward.streams SET ledger_notice_at = to_timestamp(seen.again)
FROM unnest(%(streams)s::text[], %(again)s::float8[]) seen (name, again)
WHERE stream = seen.name AND ledger_notice_at = %(mark)s

-- name: hold_figures
-- A stream can have both a hold and a queued effect, and its topic then names a tenant.
SELECT app, CASE WHEN app LIKE 'bus:%%' THEN '' ELSE code END,
       CASE WHEN NOT topic ^@ 'queued:' THEN topic END, count(*),
       extract(epoch FROM now() - min(held_at))::float8
FROM onceward.streams
WHERE held_at <= now() AND (%(apps)s::text[] IS NULL OR app = ANY (%(apps)s))
GROUP BY 1, 2, 3 ORDER BY 4 DESC

-- name: due_figures
SELECT app, count(*), extract(epoch FROM now() - min(due_at))::float8
FROM onceward.streams
WHERE due_at <= now() AND place IS NULL AND (%(apps)s::text[] IS NULL OR app = ANY (%(apps)s))
GROUP BY 1 ORDER BY 2 DESC

-- name: queued_figures
-- One that a worker has taken out is due within its lease. The bound passes over most sleeps.
SELECT app, substr(code, length('tool:') + 1), count(*) FROM (
    SELECT app, code FROM onceward.streams WHERE topic ^@ 'queued:' AND due_at IS NULL
    UNION ALL
    SELECT app, code FROM onceward.streams
    WHERE due_at <= now() + interval '1 hour' AND place IS NULL AND topic ^@ 'queued:'
) queued
WHERE %(apps)s::text[] IS NULL OR app = ANY (%(apps)s)
GROUP BY 1, 2 ORDER BY 3 DESC
