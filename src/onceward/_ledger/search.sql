-- name: search_backlog
SELECT revision, key, rebuilt_to, (
    SELECT coalesce(json_agg(json_build_array(name, length, rebuilds)), '[]')
    FROM onceward.search_backlog(%(most)s::integer)
)
FROM (VALUES (1)) one LEFT JOIN onceward.search ON true

-- name: search_rekey
-- Entries that were made under another key, or under one that is not on record, are made again.
INSERT INTO onceward.search (key, rebuilt_to) VALUES (%(key)s, '')
ON CONFLICT (only_row) DO UPDATE
SET key = excluded.key, revision = search.revision + 1,
    rebuilt_to = CASE WHEN search.key IS NULL THEN search.rebuilt_to ELSE '' END
WHERE search.key IS NOT DISTINCT FROM %(old)s

-- name: search_rebuild
UPDATE onceward.search SET revision = revision + 1, rebuilt_to = ''

-- name: search_secrets
SELECT name, coalesce((SELECT secrets FROM onceward.search_entries WHERE stream = name), 0)
FROM unnest(%(streams)s::text[]) name

-- name: search_write
SELECT onceward.search_write(
    %(revision)s::bigint, %(place)s::text, %(entries)s::jsonb, %(heads)s::jsonb
)

-- name: search_look
-- One statement, so that no stream can pass from the backlog to the index unseen by both.
SELECT (SELECT key FROM onceward.search),
       onceward.search_hits(%(terms)s::bigint[], %(app)s::text, %(most)s::integer),
       ARRAY(SELECT name FROM onceward.search_backlog(%(counted)s::integer)),
       ARRAY(SELECT stream FROM onceward.search_entries WHERE gap = 'unverified'
             ORDER BY begun_at DESC LIMIT %(counted)s),
       ARRAY(SELECT stream FROM onceward.search_entries
             WHERE gap = 'partial' AND (%(app)s::text IS NULL OR app = %(app)s)
             ORDER BY begun_at DESC LIMIT %(counted)s)
