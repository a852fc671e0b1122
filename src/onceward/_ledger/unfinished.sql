-- name: unfinished_among
-- Goes through a fixed number of rows, so that it is quick however many workflows have finished.
SELECT max(stream), coalesce(array_agg(stream ORDER BY stream) FILTER (
    WHERE state NOT IN ('unstarted', 'committed', 'aborted', 'residue')
), '{}')
FROM (
    SELECT stream, state FROM onceward.streams
    WHERE stream > %(after)s AND stream < %(before)s ORDER BY stream LIMIT %(most)s
) stretch

-- name: clock
SELECT extract(epoch FROM clock_timestamp())::float8
