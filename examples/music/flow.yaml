collections:
  music/artists:
    key: [/id]
    schema: &table
      type: object
      reduce: { strategy: merge }
      required: [id]
      properties:
        _meta: &meta { type: object, properties: { op: { enum: [c, u, d] } } }
        id: { type: integer }
        name: { type: string }

  music/albums:
    key: [/id]
    schema:
      <<: *table
      properties:
        _meta: *meta
        id: { type: integer }
        artist: { type: integer }
        title: { type: string }
        plays: { type: integer, default: 0 }

  # A join without a table: both sides publish to the artist's key, and the schema merges them.
  music/discographies:
    key: [/artist]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [artist]
      properties:
        artist: { type: integer }
        name: { type: string }
        titles: { type: array, reduce: { strategy: append } }
        plays: { type: integer, reduce: { strategy: sum } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: artists
          source: music/artists
          shuffle: { key: [/id] }
          lambda: SELECT $id AS artist, $name;
        - name: albums
          source: music/albums
          shuffle: { key: [/artist] }
          lambda: SELECT $artist, json_array($title) AS titles, $plays;
