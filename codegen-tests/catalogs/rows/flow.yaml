import: [../sources.flow.yaml]
collections:
  # A filter, with the delete branch that Estuary needs.
  t/passed:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT json($flow_document) WHERE $_meta$op != 'd' AND $n > 1;
            SELECT $id, $_meta WHERE $_meta$op = 'd';

  # Every kind of parameter, and the names that columns take.
  t/columns:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, $x, $price, $label, $flag, $tags, $extra$k, $kind, $n + 1, $flow_published_at,
            CASE WHEN $n < 0 THEN 'low' WHEN $n < 4 THEN NULL ELSE x'ff' END AS size;

  # Edits at the top of the source document.
  t/edited:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT json_patch(json_replace(json_insert(json_remove($flow_document, '$.tags'), '$.owner', 0), '$.x', $n),
            json_object('label', $grp, 'price', nullif($n, 1) || ''));

  # A document that has to be built to be known.
  t/built:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT json_set(json_object('id', $id, 'a', 1, 'a', 2), '$.deep.er', json($extra), '$.flag', json('true'));

  # A later statement can take the row away again.
  t/dropped:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, $n;
            SELECT json_object('id', $id, '_meta', json_object('op', 'd')) WHERE $n % 2;

  # Sources whose updates replace, or add.
  t/replaced:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/owners
          shuffle: any
          lambda: |
            SELECT json($flow_document);

  # An update that the source reduces.
  t/counted:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/counters
          shuffle: any
          lambda: |
            SELECT $id, $hits, $seen;

  # Redaction.
  t/redacted:
    key: [/id]
    schema:
      $ref: ../keyed.schema.yaml#id
      properties:
        label: { redact: { strategy: sha256 } }
        x: { redact: { strategy: block } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, $label, $x;
