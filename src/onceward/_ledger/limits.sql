-- name: permit
-- Sent as one message. Under any other level it would not see what was granted while it waited.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT granted, pause FROM onceward.permit({request}::jsonb)

-- name: cool
INSERT INTO onceward.cooldowns VALUES (to_timestamp(%(until)s), %(app)s, %(tool)s, %(tenant)s)
ON CONFLICT (app, tool, tenant) DO UPDATE SET until = greatest(cooldowns.until, excluded.until)

-- name: backlog
-- The cooldowns, and then those of the tools that have queued effects.
SELECT tool, tenant, extract(epoch FROM until)::float8 FROM onceward.cooldowns
WHERE app = %(app)s AND until > now()
UNION ALL
SELECT tool, NULL, NULL FROM unnest(%(tools)s::text[]) tool, LATERAL (
    SELECT FROM onceward.streams
    WHERE app = %(app)s AND code = 'tool:' || tool AND topic ^@ 'queued:' AND due_at IS NULL
    ORDER BY topic COLLATE "C" LIMIT 1
) queued

-- name: dequeue
SELECT * FROM onceward.dequeue(
    %(app)s, 'tool:' || %(tool)s, %(last)s, %(served)s::text[], %(seconds)s * interval '1 second',
    %(most)s::integer
)

-- name: sweep_fairly
SELECT * FROM onceward.sweep_fairly(
    %(app)s, %(codes)s, %(last)s, %(seconds)s * interval '1 second', %(most)s::integer
)

-- name: strand
-- Any worker may take up the queued effects of a tool that none has had for so long. Those that
-- its last worker had taken out are overdue.
WITH queued AS (
    SELECT stream, code FROM onceward.streams
    WHERE app = %(app)s AND topic ^@ 'queued:' AND due_at IS NULL
    UNION ALL
    SELECT stream, code FROM onceward.streams
    WHERE app = %(app)s AND topic ^@ 'queued:' AND due_at < now() AND place IS NULL
), gone AS MATERIALIZED (
    SELECT code FROM (SELECT DISTINCT code FROM queued) queues
    WHERE NOT EXISTS (
        SELECT FROM onceward.leases WHERE app = %(app)s AND code = ANY (codes)
          AND expires_at > now() - %(seconds)s * interval '1 second'
    )
)
UPDATE onceward.streams SET code = 'loss', due_at = clock_timestamp()
WHERE stream = ANY (ARRAY(SELECT stream FROM queued JOIN gone USING (code)))
  AND topic ^@ 'queued:'
