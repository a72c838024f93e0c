collections:
  bank/customers:
    key: [/customer_id]
    schema:
      $ref: captured.schema.yaml
      required: [customer_id]
      properties:
        customer_id: &id { type: string, format: uuid }
        name: { type: string }
        email: { type: string }
        city: { type: string }

  bank/accounts:
    key: [/account_id]
    schema:
      $ref: captured.schema.yaml
      required: [account_id]
      properties:
        account_id: *id
        customer_id: *id
        product: { enum: [credit, current, savings] }
        balance: &money { type: string, format: number }

  bank/merchants:
    key: [/merchant_id]
    schema:
      $ref: captured.schema.yaml
      required: [merchant_id]
      properties:
        merchant_id: *id
        name: { type: string }
        trade: { type: string }
        city: { type: [string, "null"] }

  bank/payments:
    key: [/payment_id]
    schema:
      $ref: captured.schema.yaml
      required: [payment_id]
      properties:
        payment_id: *id
        account_id: *id
        merchant_id: *id
        amount: *money
        status: { enum: [approved, declined, pending] }
        reference: { type: string }
        paid_at: { type: string, format: date-time }
        tags: { type: array, items: { type: string } }
