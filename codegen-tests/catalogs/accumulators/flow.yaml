import: [../sources.flow.yaml]
collections:
  # Only a group's last total survives.
  t/grouped:
    key: [/grp]
    schema: ../keyed.schema.yaml#grp
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE sums (grp TEXT PRIMARY KEY, total INTEGER);
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            INSERT INTO sums VALUES ($grp, $n) ON CONFLICT DO UPDATE SET total = total + excluded.total;
            SELECT grp, total FROM sums WHERE grp = $grp;

  # Every total does.
  t/running:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE sums (grp TEXT PRIMARY KEY, total INTEGER);
      transforms:
        - name: t
          source: t/items
          shuffle: any
          lambda: |
            INSERT INTO sums VALUES ($grp, $n) ON CONFLICT DO UPDATE SET total = total + excluded.total RETURNING $id, total;

  # Insert now, and delete later.
  t/window:
    key: [/id]
    schema: ../keyed.schema.yaml#id
    derive:
      using:
        sqlite:
          migrations:
            - |
              CREATE TABLE recent (id INTEGER PRIMARY KEY, grp TEXT, n INTEGER);
      transforms:
        - name: enter
          source: t/items
          shuffle: any
          lambda: |
            SELECT $id, count(*) AS earlier, max(n) AS most FROM recent WHERE grp = $grp;
            INSERT INTO recent VALUES ($id, $grp, $n);
        - name: leave
          source: t/items
          shuffle: any
          readDelay: 6h
          lambda: |
            DELETE FROM recent WHERE id = $id;
