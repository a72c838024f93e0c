# Counts a log of payments by status. It keeps three rows, so its memory is that of reading the input.
collections:
  bank/payments:
    key: [/payment_id]
    schema:
      type: object
      required: [payment_id]
      properties: { payment_id: { type: string }, status: { type: string } }
  bank/statuses:
    key: [/status]
    schema:
      type: object
      reduce: { strategy: merge }
      properties: { status: { type: string }, payments: { type: integer, reduce: { strategy: sum } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: count, source: bank/payments, shuffle: any, lambda: "SELECT $status, 1 AS payments;" }
