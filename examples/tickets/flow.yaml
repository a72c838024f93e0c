collections:
  venue/bookings:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [id]
      properties:
        _meta: { type: object, properties: { op: { enum: [c, u, d] } } }
        id: { type: integer }
        show: { type: string }
        seats: { type: integer, minimum: 1 }

  # Each show has ten seats. Whether a booking gets any depends on the bookings before it.
  venue/decisions:
    key: [/id]
    schema:
      type: object
      required: [id]
      properties:
        id: { type: integer }
        decision: { enum: [seated, waiting] }
    derive:
      using:
        sqlite:
          migrations:
            - CREATE TABLE houses (show TEXT PRIMARY KEY NOT NULL, free INTEGER NOT NULL DEFAULT 10);
      transforms:
        - name: decide
          source: venue/bookings
          shuffle: { key: [/show] }
          lambda: |
            INSERT INTO houses (show) VALUES ($show) ON CONFLICT DO NOTHING;
            UPDATE houses SET free = free - $seats WHERE show = $show AND $seats <= free;
            SELECT $id, $show, CASE changes() WHEN 1 THEN 'seated' ELSE 'waiting' END AS decision;
