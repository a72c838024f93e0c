# What every captured table has in common. An update may leave columns out, so it merges.
type: object
reduce: { strategy: merge }
required: [_meta]
properties:
  _meta:
    type: object
    required: [op]
    properties:
      op: { enum: [c, u, d] }
