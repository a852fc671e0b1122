-- name: piles
-- Steps from pile to pile along `streams_inbox`, so that its cost does not grow with their height.
-- That index leaves out what a worker is busy with, which is little, and is found by its owner.
WITH RECURSIVE pile AS (
    (SELECT app || '' AS app, code, coalesce(topic, '') AS topic FROM onceward.streams
     WHERE held_at IS NOT NULL AND owner IS NULL ORDER BY 1, 2, 3 LIMIT 1)
    UNION ALL
    SELECT next.* FROM pile, LATERAL (
        SELECT app || '', code, coalesce(topic, '') FROM onceward.streams
        WHERE held_at IS NOT NULL AND owner IS NULL
          AND (app || '', code, coalesce(topic, '')) > (pile.app, pile.code, pile.topic)
        ORDER BY 1, 2, 3 LIMIT 1
    ) next
), owned AS MATERIALIZED (
    SELECT app, code, topic, held_at, owner FROM onceward.streams WHERE owner IS NOT NULL
)
SELECT app, code, topic, count(*) FROM (
    SELECT pile.* FROM pile, LATERAL (
        SELECT FROM onceward.streams
        WHERE held_at IS NOT NULL AND owner IS NULL
          AND (app || '', code, coalesce(topic, '')) = (pile.app, pile.code, pile.topic)
          AND held_at AT TIME ZONE 'UTC' <= CASE
              WHEN pile.code = 'loss' THEN 'infinity' ELSE now() AT TIME ZONE 'UTC' END
        ORDER BY held_at AT TIME ZONE 'UTC' LIMIT %(most)s
    ) held
    UNION ALL
    SELECT app, code, coalesce(topic, '') FROM owned
    WHERE held_at <= now() OR held_at IS NOT NULL AND owner NOT IN (
        SELECT epoch FROM onceward.leases WHERE NOT ended AND expires_at > now()
    )
    UNION ALL
    SELECT 'bus:' || destination, 'arrival', '' FROM onceward.arrivals
) held
GROUP BY 1, 2, 3 ORDER BY 1, 2, 3

-- name: oldest_in_piles
-- An attempt whose worker is gone may be a hold before its `held_at`.
WITH pile AS (
    SELECT * FROM unnest(%(apps)s::text[], %(codes)s::text[], %(topics)s::text[]) p(app, code, topic)
), owned AS MATERIALIZED (
    SELECT stream, app, code, topic, held_at, owner FROM onceward.streams WHERE owner IS NOT NULL
)
SELECT stream, held_at FROM (
    SELECT held.* FROM pile, LATERAL (
        SELECT stream, held_at FROM onceward.streams
        WHERE held_at IS NOT NULL AND owner IS NULL
          AND (app || '', code, coalesce(topic, '')) = (pile.app, pile.code, pile.topic)
          AND (held_at AT TIME ZONE 'UTC', left(stream, 300))
              >= (%(since)s AT TIME ZONE 'UTC', left(%(stream)s, 300))
          AND (held_at <> %(since)s OR stream > %(stream)s)
          AND held_at AT TIME ZONE 'UTC' <= CASE
              WHEN pile.code = 'loss' THEN 'infinity' ELSE now() AT TIME ZONE 'UTC' END
        ORDER BY held_at AT TIME ZONE 'UTC', left(stream, 300) FETCH FIRST %(most)s ROWS WITH TIES
    ) held
    UNION ALL
    SELECT stream, held_at FROM owned
    WHERE (app, code, coalesce(topic, '')) IN (TABLE pile) AND (held_at <= now() OR owner NOT IN (
        SELECT epoch FROM onceward.leases WHERE NOT ended AND expires_at > now()
    ))
    UNION ALL
    SELECT id, arrived_at FROM onceward.arrivals
    WHERE ('bus:' || destination, 'arrival', '') IN (TABLE pile)
) held
WHERE (held_at, stream) > (%(since)s, %(stream)s)
ORDER BY held_at, stream LIMIT %(most)s
