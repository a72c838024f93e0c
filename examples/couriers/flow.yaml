# Only the sources are here. The views are in flowc.toml.
collections:
  city/riders:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [id]
      properties:
        _meta: &meta { type: object, properties: { op: { enum: [c, u, d] } } }
        id: { type: integer }
        name: { type: string }
        depot: { type: string }
        mentor: { type: [integer, "null"] }

  city/trips:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [id]
      properties:
        _meta: *meta
        id: { type: integer }
        rider: { type: integer }
        metres: { type: integer }
        fee: { type: string, format: number }

tests:
  city/tests/a-rider-without-trips-is-idle:
    - ingest:
        collection: city/riders
        documents:
          - { _meta: { op: c }, id: 1, name: Fox }
          - { _meta: { op: c }, id: 2, name: Hare }
    - ingest:
        collection: city/trips
        documents:
          - { _meta: { op: c }, id: 1, rider: 1 }
          - { _meta: { op: u }, id: 1, rider: 2 }
    - verify:
        collection: city/idle
        documents:
          - { id: 1, name: Fox }
