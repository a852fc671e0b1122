-- name: doctor_settings
SELECT name, setting FROM pg_settings

-- name: doctor_unlogged
SELECT relname FROM pg_class
WHERE relnamespace = to_regnamespace('onceward') AND relkind = 'r' AND relpersistence = 'u'
ORDER BY 1

-- name: doctor_unvacuumed
SELECT relname FROM pg_class, pg_options_to_table(reloptions)
WHERE relnamespace = to_regnamespace('onceward')
  AND CASE WHEN option_name = 'autovacuum_enabled' THEN NOT option_value::boolean END
ORDER BY 1

-- name: doctor_standbys
-- Any role sees the name. The rest is null without pg_read_all_stats.
SELECT application_name, state, sync_state FROM pg_stat_replication
WHERE state IS DISTINCT FROM 'backup' ORDER BY 1

-- name: doctor_slots
SELECT slot_name, active, wal_status, pg_size_pretty(pg_current_wal_lsn() - restart_lsn)
FROM pg_replication_slots WHERE wal_status IS NOT NULL ORDER BY 1

-- name: doctor_horizon
-- Whatever keeps dead rows of this database alive, with its age in transactions. A transaction
-- that has written does so from any database. A snapshot does only from this one, and is not to
-- blame while it merely waits on such a transaction. A running vacuum holds nothing back.
WITH writers AS (
    SELECT backend_xid AS xid FROM pg_stat_activity WHERE backend_xid IS NOT NULL
    UNION ALL SELECT transaction FROM pg_prepared_xacts
), sessions AS (
    SELECT *, greatest(age(backend_xid), CASE
        WHEN datname = current_database() AND backend_xmin NOT IN (TABLE writers)
        THEN age(backend_xmin) END
    ) AS age
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
)
SELECT * FROM (
    SELECT 'session', pid::text, age, usename::text, datname::text, application_name,
           date_trunc('second', clock_timestamp() - xact_start)::text
    FROM sessions
    UNION ALL
    SELECT 'prepared', quote_literal(gid), age(transaction), owner, database, NULL,
           date_trunc('second', clock_timestamp() - prepared)::text
    FROM pg_prepared_xacts
    UNION ALL
    SELECT 'slot', slot_name, age(xmin), NULL, NULL, NULL, NULL FROM pg_replication_slots
    UNION ALL
    SELECT 'standby', application_name, age(backend_xmin), NULL, NULL, NULL, NULL
    FROM pg_stat_replication
) holders
WHERE age IS NOT NULL ORDER BY age DESC LIMIT %(most)s

-- name: doctor_roles
-- The roles that matter, and the ways in which each could rewrite the log or the schema, also
-- by first becoming another role. It reads only catalogs, so it needs no right to the schema.
WITH log AS (
    SELECT oid, relnamespace, relowner, relacl FROM pg_class
    WHERE relnamespace = to_regnamespace('onceward') AND relname = 'log'
), owners AS (
    SELECT nspowner FROM pg_namespace, log WHERE pg_namespace.oid = relnamespace
    UNION SELECT c.relowner FROM pg_class c JOIN log USING (relnamespace)
    UNION SELECT proowner FROM pg_proc, log WHERE pronamespace = relnamespace
), runtime AS (
    SELECT grantee FROM log, aclexplode(relacl)
    WHERE privilege_type = 'INSERT' AND grantee <> relowner
    UNION SELECT usesysid FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'onceward'
)
SELECT role.rolname, role.oid IN (TABLE runtime), ARRAY(
    SELECT power || CASE WHEN other.oid = role.oid THEN '' ELSE ' as ' || other.rolname END
    FROM pg_roles other, LATERAL (VALUES
        ('is a superuser', other.rolsuper),
        ('owns the schema or a part of it', other.oid IN (TABLE owners)),
        ('owns the database', other.oid = (
            SELECT datdba FROM pg_database WHERE datname = current_database()
        )),
        ('may join any role', other.rolcreaterole
            AND current_setting('server_version_num')::integer < 160000),
        ('may write the server''s files',
            other.rolname IN ('pg_write_server_files', 'pg_execute_server_program')),
        ('may create in the schema', has_schema_privilege(other.oid, log.relnamespace, 'CREATE')),
        ('may change or delete records',
            has_table_privilege(other.oid, log.oid, 'DELETE, TRUNCATE, TRIGGER')
            OR has_any_column_privilege(other.oid, log.oid, 'UPDATE'))
    ) powers (power, has)
    WHERE has AND pg_has_role(role.oid, other.oid, 'MEMBER')
    ORDER BY other.oid <> role.oid, other.rolname, power LIKE 'may%', power
)
FROM pg_roles role, log
WHERE role.oid IN (TABLE runtime) OR role.rolname = session_user ORDER BY 1

-- name: doctor_session
SELECT pg_backend_pid(), ssl, client_addr IS NULL
FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE pid = pg_backend_pid()

-- name: doctor_codeless
-- Messages and the effects of remote producers are moved on by others than workers, and
-- residue needs only a person.
WITH workers AS (
    SELECT app, codes FROM onceward.leases
    WHERE NOT ended AND expires_at > now() AND codes IS NOT NULL
), waiting AS (
    SELECT app, CASE WHEN code = 'loss' THEN '' ELSE code END AS code,
           count(*) FILTER (WHERE held_at <= now()) AS held,
           count(*) FILTER (WHERE (held_at IS NULL OR held_at > now()) AND NOT queued) AS due,
           count(*) FILTER (WHERE queued) AS queued
    FROM onceward.streams, LATERAL (SELECT coalesce(topic ^@ 'queued:', false)) its (queued)
    WHERE (held_at <= now() OR due_at <= now() OR queued OR owner IS NOT NULL AND owner NOT IN (
        SELECT epoch FROM onceward.leases WHERE NOT ended AND expires_at > now()
    )) AND NOT app ^@ 'bus:' AND NOT app ^@ %(remote)s
      AND topic IS DISTINCT FROM 'residue'
    GROUP BY 1, 2
)
SELECT app, code, held, due, queued, (SELECT count(*) FROM workers WHERE app = waiting.app)
FROM waiting
WHERE NOT EXISTS (SELECT FROM workers WHERE app = waiting.app AND (code = '' OR code = ANY (codes)))
ORDER BY 1, 2

-- name: doctor_listings
-- Those that are long overdue, and those that fail and have not succeeded for as long.
SELECT app, tool, CASE WHEN due_at < lately THEN date_trunc('second', now() - due_at)::text END,
       date_trunc('second', now() - done_at)::text,
       '(' || quote_literal(app) || ', ' || quote_literal(tool) || ')'
FROM onceward.listings, LATERAL (SELECT now() - %(grace)s * interval '1 second') since (lately)
WHERE due_at < lately OR failure IS NOT NULL AND (done_at IS NULL OR done_at < lately)
ORDER BY 1, 2
