import: [sources.flow.yaml]
collections:
  # A filter. A payment leaves when it stops being approved; the lambda need not say so.
  bank/approved:
    key: [/payment_id]
    schema:
      type: object
      required: [payment_id]
      properties:
        payment_id: { type: string, format: uuid }
        account_id: { type: string, format: uuid }
        amount: { type: string, format: number }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: keepApproved
          source: bank/payments
          shuffle: any
          lambda: SELECT json($flow_document) WHERE $status = 'approved';
