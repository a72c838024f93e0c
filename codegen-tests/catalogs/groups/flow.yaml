# Derivations whose state for one key is large. They are also run on a stream with a busy key.
import: [../sources.flow.yaml]
collections:
  t/recent:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: &mirror
        sqlite:
          migrations:
            - |
              CREATE TABLE kept (id INTEGER PRIMARY KEY, grp TEXT, n INTEGER, label TEXT);
              CREATE INDEX by_group ON kept (grp, n, label);
      transforms:
        - name: add
          source: t/items
          shuffle: any
          lambda: |
            INSERT INTO kept VALUES ($id, $grp, $n, $label);
            SELECT $id, sum(n) AS total, min(n) AS least, count(DISTINCT label) AS labels
            FROM kept WHERE grp = $grp AND $id % 4 != 0;
        - name: expire
          source: t/items
          shuffle: any
          readDelay: 8h
          lambda: DELETE FROM kept WHERE id = $id AND $id % 97 != 0;

  # Only a group's last read is seen.
  t/overall:
    key: [/grp]
    schema: ../keyed.schema.yaml#grp
    derive:
      using: *mirror
      transforms:
        - name: add
          source: t/items
          shuffle: any
          lambda: |
            INSERT INTO kept VALUES ($id, $grp, $n, $label);
            SELECT grp, sum(DISTINCT n) AS total, count(*) AS docs FROM kept WHERE grp = $grp GROUP BY grp;

  t/step:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: &latest { sqlite: { migrations: ["CREATE TABLE latest (grp TEXT NOT NULL PRIMARY KEY, n INTEGER);"] } }
      transforms:
        - name: compare
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, $n - (SELECT n FROM latest WHERE grp = $grp) AS step;
            INSERT INTO latest SELECT $grp, $n ON CONFLICT DO UPDATE SET n = $n;

  # The SQLite operator is given only the members that the lambda binds.
  t/records:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: *latest
      transforms:
        - name: beat
          source: t/items
          shuffle: any
          lambda: |
            INSERT INTO latest VALUES ($grp, $n) ON CONFLICT DO UPDATE SET n = $n WHERE $n >= n;
            SELECT $id, changes() AS beats, $extra$k;

  t/profile:
    key: [/grp]
    schema:
      $ref: ../keyed.schema.yaml#grp
      reduce: { strategy: merge }
      properties:
        byOwner:
          type: object
          reduce: { strategy: merge }
          additionalProperties: { type: integer, reduce: { strategy: sum } }
        top:
          type: object
          reduce: { strategy: maximize, key: [/n] }
          properties: { id: { reduce: { strategy: firstWriteWins } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: add
          source: t/items
          shuffle: any
          lambda: |
            SELECT $grp, json_object('of ' || ifnull($owner, 0), $n) AS byOwner,
              json_object('id', $id, 'n', $n, 'label', $label) AS top;

  # The length of the array is found once, and not for each item.
  t/shares:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using: { sqlite: {} }
      transforms:
        - name: split
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id * 10 + key AS id, 1.0 / json_array_length($tags) AS share,
              iif(key > 9, json($label), NULL) AS never
            FROM json_each($tags);
