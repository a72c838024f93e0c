collections:
  # A captured table. It declares `_meta.op`, so each document is a change to the row with its key.
  shop/orders:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [id]
      properties:
        _meta:
          type: object
          properties:
            op: { enum: [c, u, d] }
        id: { type: integer }
        customer: { type: string }
        cents: { type: integer }

  # What each customer has spent. The lambda only adds; flowc takes an order back when it changes.
  shop/spending:
    key: [/customer]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [customer]
      properties:
        customer: { type: string }
        orders: { type: integer, reduce: { strategy: sum } }
        cents: { type: integer, reduce: { strategy: sum } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: addOrder
          source: shop/orders
          shuffle: any
          lambda: SELECT $customer, 1 AS orders, $cents;

tests:
  shop/tests/spending-follows-changes:
    - ingest:
        collection: shop/orders
        documents:
          - { _meta: { op: c }, id: 1, customer: north, cents: 500 }
          - { _meta: { op: c }, id: 2, customer: north, cents: 250 }
          - { _meta: { op: c }, id: 3, customer: south, cents: 900 }
    - verify:
        collection: shop/spending
        documents:
          - { customer: north, orders: 2, cents: 750 }
          - { customer: south, orders: 1, cents: 900 }
    - ingest:
        description: One order is corrected, and one cancelled.
        collection: shop/orders
        documents:
          - { _meta: { op: u }, id: 1, customer: north, cents: 100 }
          - { _meta: { op: d }, id: 3, customer: south, cents: 900 }
    - verify:
        collection: shop/spending
        documents:
          - { customer: north, orders: 2, cents: 350 }
