import: [approved.flow.yaml]
collections:
  # An aggregate, written as the schema's reductions.
  bank/account-totals:
    key: [/account_id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [account_id]
      properties:
        account_id: { type: string, format: uuid }
        payments: { type: integer, reduce: { strategy: sum } }
        total_cents: { type: integer, reduce: { strategy: sum } }
        smallest_cents: { type: integer, reduce: { strategy: minimize } }
        largest_cents: { type: integer, reduce: { strategy: maximize } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: addPayment
          source: bank/approved
          shuffle: any
          lambda: |
            WITH payment AS (SELECT CAST(round($amount * 100) AS INTEGER) AS cents)
            SELECT $account_id, 1 AS payments, cents AS total_cents, cents AS smallest_cents, cents AS largest_cents
            FROM payment;
