import: [../sources.flow.yaml]
collections:
  # A delayed read of a table is taken back if the latest clock goes.
  t/due:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: now
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, 'new' AS stage;
        - name: later
          source: t/items
          shuffle: any
          readDelay: 5h
          lambda: |
            SELECT $id, 'old' AS stage;

  # A log with priorities and a delay.
  t/sequence:
    key: [/grp]
    schema:
      $ref: ../keyed.schema.yaml#grp
      reduce: { strategy: merge }
      properties:
        seen: { reduce: { strategy: append } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: now
          source: t/events
          shuffle: any
          lambda: |
            SELECT $grp, json_array($id) AS seen;
        - name: first
          source: t/events
          shuffle: any
          priority: 2
          lambda: |
            SELECT $grp, json_array(-$id) AS seen WHERE $n > 3;
        - name: later
          source: t/events
          shuffle: any
          readDelay: 3h
          lambda: |
            SELECT $grp, json_array('late') AS seen;

  # A log that reads a derived log.
  t/relayed:
    key: [/id]
    schema:
      $ref: ../keyed.schema.yaml#id
      reduce: { strategy: merge }
      properties:
        seen: { reduce: { strategy: append } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/sequence
          shuffle: any
          readDelay: 1h
          lambda: |
            SELECT length($grp) AS id, $seen;

  # Partitions and time bounds.
  t/selected:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: { name: t/items, partitions: { include: { kind: [a, b, "1"] }, exclude: { kind: [b] } }, notBefore: "2026-02-01T09:00:00Z" }
          shuffle: any
          lambda: |
            SELECT $id, $kind;

  # The history of a source table and of a derived one.
  t/audit:
    key: [/id]
    schema:
      $ref: ../keyed.schema.yaml#id
      reduce: { strategy: merge }
      properties:
        seen: { reduce: { strategy: append } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: source
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, json_array($_meta$op, $n) AS seen;
        - name: derived
          source: t/due
          shuffle: any
          lambda: |
            SELECT $id, json_array($flow_document ->> '$._meta.op') AS seen;
