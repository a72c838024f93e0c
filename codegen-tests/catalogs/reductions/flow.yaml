import: [../sources.flow.yaml]
collections:
  # Each member by its own strategy.
  t/totals:
    key: [/grp]
    schema:
      $ref: ../keyed.schema.yaml#grp
      reduce: { strategy: merge }
      properties:
        sum: { type: number, reduce: { strategy: sum } }
        least: { reduce: { strategy: minimize } }
        most: { reduce: { strategy: maximize } }
        first: { reduce: { strategy: firstWriteWins } }
        decimal: { type: string, format: number, reduce: { strategy: sum } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: items
          source: t/items
          shuffle: any
          lambda: |
            SELECT $grp, $x AS sum, $x AS least, $label AS most, $id AS first, $id AS last, $flow_document ->> 'price' AS decimal WHERE $price != 0;
        - name: regions
          source: t/regions
          shuffle: any
          lambda: |
            SELECT $code AS grp, $rate AS sum, $title;

  # The last write falls back to the one before.
  t/latest:
    key: [/grp]
    schema: ../keyed.schema.yaml#grp
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $grp, $id, $n;

  # Strategies that need whole documents.
  t/lists:
    key: [/grp]
    schema:
      $ref: ../keyed.schema.yaml#grp
      reduce: { strategy: merge }
      properties:
        ids: { reduce: { strategy: append } }
        owners: { type: object, reduce: { strategy: set } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $grp, json_array($id) AS ids, json_object(iif($n > 1, 'add', 'remove'), json_array($owner)) AS owners;

  # Derived rows arrive in the order of the reads that first published them.
  t/chained:
    key: [/id]
    schema:
      $ref: ../keyed.schema.yaml#id
      reduce: { strategy: merge }
      properties:
        seen: { reduce: { strategy: append } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: totals
          source: t/totals
          shuffle: any
          lambda: |
            SELECT length($grp) AS id, json_array($grp, $sum) AS seen;
        - name: latest
          source: t/latest
          shuffle: any
          lambda: |
            SELECT length($grp) AS id, json_array($grp) AS seen;

  # A log, mixed with a table.
  t/logged:
    key: [/grp]
    schema:
      $ref: ../keyed.schema.yaml#grp
      reduce: { strategy: merge }
      properties:
        sum: { type: number, reduce: { strategy: sum } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: events
          source: t/events
          shuffle: any
          lambda: |
            SELECT $grp, $n AS sum, $id AS last;
        - name: items
          source: t/items
          shuffle: any
          priority: 1
          lambda: |
            SELECT $grp, $n AS sum, -$id AS last;
