# The sources of every test catalog. `src/stream.rs` makes changes to them.
collections:
  t/items:
    key: [/id]
    schema:
      type: object
      required: [id, grp, n, at, _meta]
      if: { properties: { _meta: { properties: { op: { const: d } } } } }
      then: { reduce: { strategy: merge, delete: true } }
      else: { reduce: { strategy: merge } }
      properties:
        _meta: &meta { type: object, required: [op], properties: { op: { enum: [c, u, d] } } }
        id: { type: integer }
        grp: { type: string }
        n: { type: integer }
        at: { type: string, format: date-time }
        owner: { type: [integer, "null"] }
        x: { type: number, default: 0 }
        price: { type: string, format: number, default: "0.00" }
        label: { type: [string, "null"], maxLength: 9 }
        flag: { type: boolean }
        tags: { type: array, items: { type: string } }
        parts: { type: array, items: { type: object, required: [sku], properties: { count: { minimum: 1 } } } }
        extra: { type: object, reduce: { strategy: merge }, properties: { k: true } }
    projections:
      kind: { location: /grp, partition: true }

  # An update replaces the row.
  t/owners:
    key: [/id]
    schema:
      type: object
      required: [id]
      additionalProperties: false
      properties: { _meta: *meta, id: { type: integer }, name: { type: string }, region: { type: string } }

  t/regions:
    key: [/code]
    schema:
      type: object
      required: [code, rate]
      reduce: { strategy: merge }
      properties: { _meta: *meta, code: { type: string }, rate: { type: integer }, title: { type: string } }

  # An update adds to the row.
  t/counters:
    key: [/id]
    schema:
      type: object
      required: [id]
      reduce: { strategy: merge }
      properties:
        _meta: *meta
        id: { type: integer }
        hits: { type: integer, reduce: { strategy: sum } }
        seen: { type: array, reduce: { strategy: append } }

  t/events:
    key: [/id]
    schema:
      type: object
      required: [id, grp, owner, n, at]
      properties:
        id: { type: integer }
        grp: { type: string }
        owner: { type: integer }
        n: { type: integer }
        at: { type: string, format: date-time }
