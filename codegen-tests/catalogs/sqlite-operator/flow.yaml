import: [../sources.flow.yaml]
collections:
  # A decision by order replays one group.
  t/rationed:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE stock (grp TEXT PRIMARY KEY, free INTEGER);
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            INSERT OR IGNORE INTO stock VALUES ($grp, 8);
            UPDATE stock SET free = free - $n WHERE grp = $grp AND free >= $n;
            SELECT $id, changes() AS granted;

  # A trigger can reach any row, so all is replayed.
  t/triggered:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE seen (n);
              CREATE TABLE tally AS SELECT 0 AS total;
              CREATE TRIGGER counting AFTER INSERT ON seen BEGIN UPDATE tally SET total = total + new.n; END;
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            INSERT INTO seen VALUES ($n);
            SELECT $id, total FROM tally;

  # Without a table, each row stands alone.
  t/recursive:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            WITH RECURSIVE up (k) AS (SELECT 0 UNION ALL SELECT k + 1 FROM up WHERE k < $n)
            SELECT $id, sum(k) OVER (ORDER BY k ROWS 2 PRECEDING EXCLUDE CURRENT ROW) AS total FROM up;

  # A derivation that reads itself.
  t/countdown:
    key: [/id]
    schema:
      $ref: ../keyed.schema.yaml#id
      reduce: { strategy: merge }
      properties:
        steps: { type: number, reduce: { strategy: sum } }
        rest: { type: integer }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: start
          source: t/events
          shuffle: any
          lambda: |
            SELECT $owner AS id, $n AS rest, 1 AS steps;
        - name: again
          source: t/countdown
          shuffle: any
          lambda: |
            SELECT $id, $rest - 1 AS rest, 1 AS steps WHERE $rest > 0;

  # A row is taken back even if computing it again would differ.
  t/unstable:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, $n, random() AS ticket, datetime('now') AS at WHERE $n > 0;
