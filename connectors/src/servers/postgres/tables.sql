-- One JSON object for each table that the last condition selects, as `SourceTable` reads it.
-- It takes no lock on a table, so it neither waits for the source's statements nor holds them up.
WITH publication AS (
  SELECT oid, xmin, pubname FROM pg_publication
  WHERE pubname = {publication} AND pubinsert AND pubupdate AND pubdelete AND pubtruncate
), published AS MATERIALIZED (
  SELECT schemaname, tablename FROM pg_publication_tables WHERE pubname = (SELECT pubname FROM publication)
)
SELECT json_build_object(
  'oid', c.oid::int8, 'schema', n.nspname, 'name', c.relname, 'is_partitioned', c.relkind = 'p',
  'is_readable', has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
  'columns', coalesce(attributes.columns, '[]'), 'generated', coalesce(attributes.generated, '{}'),
  'unique_keys', coalesce(indexes.keys, '[]'), 'relations', tree.relations,
  'signature', md5(concat(attributes.versions, tree.versions, types.versions)))
FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace,

LATERAL (
  SELECT json_agg(json_build_object('name', attname, 'number', attnum, 'type_oid', atttypid::int8, 'is_nullable', NOT attnotnull)
      ORDER BY attnum) FILTER (WHERE attgenerated = '') AS columns,
    array_agg(attname) FILTER (WHERE attgenerated <> '') AS generated,
    array_agg(attnum || ':' || xmin ORDER BY attnum) AS versions
  FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
) AS attributes,

LATERAL (
  SELECT json_agg(json_build_object('oid', indexrelid::int8, 'is_primary', indisprimary, 'is_immediate', indimmediate,
    'columns', ARRAY(
      SELECT attname FROM unnest(indkey::int2[]) WITH ORDINALITY AS part (number, place)
      JOIN pg_attribute ON attrelid = c.oid AND attnum = number WHERE place <= indnkeyatts ORDER BY place)
    ) ORDER BY indexrelid) AS keys
  FROM pg_index WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
) AS indexes,

-- Every type that a column's text depends on, however indirectly.
LATERAL (
  WITH RECURSIVE used (oid) AS (
    SELECT atttypid FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    UNION
    SELECT part.oid FROM used JOIN pg_type AS t ON t.oid = used.oid, LATERAL (
      SELECT t.typbasetype UNION ALL SELECT t.typelem
      UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
      UNION ALL SELECT rngsubtype FROM pg_range AS r WHERE t.oid::text IN (rngtypid::text, to_jsonb(r) ->> 'rngmultitypid')
    ) AS part (oid) WHERE part.oid <> 0
  )
  SELECT array_agg(concat(
    ARRAY(SELECT e.oid || ':' || e.xmin FROM pg_enum AS e WHERE enumtypid = t.oid ORDER BY e.oid),
    ARRAY(SELECT attnum || ':' || xmin FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum)
  ) ORDER BY t.oid) AS versions
  FROM used JOIN pg_type AS t ON t.oid = used.oid
) AS types,

-- The table itself, and its partitions at any depth.
LATERAL (
  WITH RECURSIVE member (oid) AS (
    SELECT c.oid UNION ALL SELECT inhrelid FROM member JOIN pg_inherits ON inhparent = member.oid WHERE c.relkind = 'p'
  )
  SELECT json_agg(json_build_object(
      'oid', m.oid::int8, 'schema', s.nspname, 'name', m.relname, 'is_leaf', m.relkind <> 'p',
      'is_logged', m.relpersistence = 'p' AND m.relkind <> 'f', 'is_full', m.relreplident = 'f',
      'identity', identity.columns,
      'is_blocked', current_setting('server_version_num')::int >= 180000 AND identity.is_generated,
      'coverage', CASE WHEN (s.nspname, m.relname) IN (TABLE published) AND NOT entries.is_filtered
        THEN left(md5(concat((SELECT oid || ':' || xmin FROM publication), entries.oids, schemas.oids)), 12) END
    ) ORDER BY m.oid) AS relations,
    array_agg(concat_ws(':', m.oid, m.relfilenode, m.relreplident, identity.columns,
      (SELECT min(d.xmin::text) FROM pg_depend AS d WHERE classid = 'pg_class'::regclass AND objid = m.oid AND refclassid = 'pg_namespace'::regclass),
      (SELECT min(i.xmin::text) FROM pg_inherits AS i WHERE inhrelid = m.oid)
    ) ORDER BY m.oid) AS versions
  FROM member JOIN pg_class AS m ON m.oid = member.oid JOIN pg_namespace AS s ON s.oid = m.relnamespace,
  LATERAL (
    SELECT coalesce(array_agg(attname ORDER BY attnum), '{}') AS columns, coalesce(bool_or(attgenerated <> ''), false) AS is_generated
    FROM pg_attribute WHERE attrelid = m.oid AND attnum > 0 AND NOT attisdropped AND (m.relreplident = 'f' OR EXISTS (
      SELECT FROM pg_index WHERE indrelid = m.oid AND indisvalid AND indimmediate
        AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
        AND CASE m.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END))
  ) AS identity,
  -- Only newer servers have row filters, column lists and publications of a schema.
  LATERAL (
    SELECT array_agg(r.oid ORDER BY r.oid) AS oids,
      coalesce(bool_or(coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL), false) AS is_filtered
    FROM pg_publication_rel AS r
    WHERE prpubid = (SELECT oid FROM publication) AND (prrelid = m.oid OR prrelid IN (SELECT relid FROM pg_partition_ancestors(m.oid)))
  ) AS entries,
  LATERAL (
    SELECT array_agg(objid ORDER BY objid) AS oids FROM pg_depend AS d JOIN pg_depend AS e USING (classid, objid)
    WHERE classid = to_regclass('pg_catalog.pg_publication_namespace')
      AND d.refclassid = 'pg_publication'::regclass AND d.refobjid = (SELECT oid FROM publication)
      AND e.refclassid = 'pg_namespace'::regclass AND e.refobjid IN (s.oid, n.oid)
  ) AS schemas
) AS tree

WHERE c.relkind IN ('r', 'p') AND {condition}
ORDER BY n.nspname, c.relname
