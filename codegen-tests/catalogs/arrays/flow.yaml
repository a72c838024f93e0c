import: [../sources.flow.yaml]
collections:
  # A flat map. A repeated tag is one row.
  t/tags:
    key: [/id, /tag]
    schema: ../keyed.schema.yaml#tagged
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT json_set(json_remove($flow_document, '$.tags'), '$.tag', value, '$.place', key) FROM json_each($tags);

  # A reduction within the row.
  t/tag-uses:
    key: [/id, /tag]
    schema:
      $ref: ../keyed.schema.yaml#tagged
      reduce: { strategy: merge }
      properties:
        uses: { type: number, reduce: { strategy: sum } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, value AS tag, 1 AS uses FROM json_each($tags);

  # GROUP BY over an array.
  t/skus:
    key: [/id, /tag]
    schema: ../keyed.schema.yaml#tagged
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, value ->> 'sku' AS tag, sum(value ->> 'count') AS count, json_group_array(key) AS places
            FROM json_each($parts) GROUP BY 2 HAVING count(*) < 3;

  # Subqueries over the document.
  t/summary:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            WITH t AS (SELECT DISTINCT lower(value) AS tag FROM json_each($tags))
            SELECT $id, (SELECT group_concat(tag, '+') FROM t) AS tags, 'x' IN (SELECT tag FROM t) AS has_x,
            (SELECT value FROM json_each($parts) ORDER BY value ->> 'count' DESC LIMIT 1) AS largest;

  # UNION ALL, a left join and a cross product.
  t/united:
    key: [/id, /tag]
    schema: ../keyed.schema.yaml#tagged
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, 'group' AS tag, $grp AS value UNION ALL SELECT $id, 'tag', t.value FROM (SELECT 1) LEFT JOIN json_each($tags) AS t ON t.key > 0;
            SELECT $id, a.value || b.value AS tag FROM json_each($tags) AS a, json_each($tags) AS b WHERE a.key < b.key;
